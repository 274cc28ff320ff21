"""The harness's own command line, which has no way to load a model type from another package."""

# mypy: disable-error-code="import-untyped"

import json
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from lm_eval.__main__ import cli_evaluate


def run(model_args: Mapping[str, Any], options: Sequence[str]) -> None:
    sys.argv[1:] = ["run", "--model", "kvdecode", "--model_args", json.dumps(model_args), *options]
    cli_evaluate()
