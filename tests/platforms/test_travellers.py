"""Built folders and saved contexts move between platforms.

Each folder of travellers/ was written on the platform that it names, by running this file there.
"""

import sys
from pathlib import Path

import numpy as np
import pytest
from portable import CHECKPOINT

from kvdecode import LLM
from kvdecode.files import locate
from kvdecode.weights import build

TRAVELLERS = Path(__file__).with_name("travellers")
IDS = [*range(3, 27)]
each = pytest.mark.parametrize("origin", ["linux", "windows", "arm"])


def write(folder):
    build(locate(CHECKPOINT), folder / "built", "int8")
    with LLM(folder / "built") as llm, llm.context() as context:
        context.append(IDS)
        context.save(folder / "context.safetensors")


@each
def test_a_folder_has_the_same_bytes_wherever_it_was_built(origin, folder):
    def contents(root):
        return {path.name: path.read_bytes() for path in (root / "built").iterdir()}

    write(folder)
    assert contents(folder) == contents(TRAVELLERS / origin)


@each
@pytest.mark.parametrize("brings_folder", [True, False])
def test_a_context_keeps_its_kv(origin, brings_folder, folder):
    source = TRAVELLERS / origin / "built" if brings_folder else CHECKPOINT
    with LLM(source, precision="int8") as llm:
        context = llm.restore(TRAVELLERS / origin / "context.safetensors")
        assert context.token_ids == IDS
        logits = context.logits()
        assert llm.stats().computed_tokens == 1
    expected = np.load(CHECKPOINT / "logits.npy")[-1]
    np.testing.assert_allclose(logits, expected, atol=0.1 * expected.std())


if __name__ == "__main__":
    write(TRAVELLERS / sys.argv[1])
