"""Built folders and saved contexts move between platforms.

Each context in travellers/ was saved on the platform that it names, by running this file there.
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


def test_a_folder_has_the_same_bytes_wherever_it_is_built(folder):
    def contents(root):
        return {path.name: path.read_bytes() for path in (root / "built").iterdir()}

    build(locate(CHECKPOINT), folder / "built", "int8")
    assert contents(folder) == contents(TRAVELLERS)


@pytest.mark.parametrize("origin", ["linux", "windows", "arm"])
@pytest.mark.parametrize("brings_folder", [True, False])
@pytest.mark.parametrize("kv_dtype", ["auto", "fp16", "int16"])
def test_a_context_keeps_its_kv(origin, brings_folder, kv_dtype, folder):
    source = TRAVELLERS / "built" if brings_folder else CHECKPOINT
    with LLM(source, precision="int8", kv_dtype=kv_dtype) as llm:
        context = llm.restore(TRAVELLERS / f"{origin}.safetensors")
        assert context.token_ids == IDS
        logits = context.logits()
        assert llm.stats().computed_tokens == 1
    expected = np.load(CHECKPOINT / "logits.npy")[-1]
    np.testing.assert_allclose(logits, expected, atol=0.1 * expected.std())


if __name__ == "__main__":
    build(locate(CHECKPOINT), TRAVELLERS / "built", "int8")
    with LLM(TRAVELLERS / "built") as llm, llm.context() as context:
        context.append(IDS)
        context.save(TRAVELLERS / f"{sys.argv[1]}.safetensors")
