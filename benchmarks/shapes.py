"""Random checkpoints in the shapes of published models: `python -m benchmarks.shapes NAME`.

It prints a folder to give to `compare` as its --model. Speed does not depend on the values.
"""

import argparse
import json
import shutil
from math import prod
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

from benchmarks.environments import STORE
from benchmarks.processes import MODEL
from kvdecode.files import locate
from kvdecode.files.atomic import atomic_folder
from kvdecode.models import describe

SHAPES: dict[str, dict[str, Any]] = {
    "Phi-3-mini": {
        "model_type": "phi3",
        "vocab_size": 32064,
        "hidden_size": 3072,
        "intermediate_size": 8192,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "max_position_embeddings": 4096,
        "sliding_window": 2047,
    },
    "Llama-3.2-1B": {
        "model_type": "llama",
        "architectures": ["LlamaForCausalLM"],
        "vocab_size": 128256,
        "hidden_size": 2048,
        "intermediate_size": 8192,
        "num_hidden_layers": 16,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "max_position_embeddings": 131072,
        "rope_theta": 5e5,
        "tie_word_embeddings": True,
    },
    "Qwen3.5-0.8B": {
        "model_type": "qwen3_5",
        "architectures": ["Qwen3_5ForConditionalGeneration"],
        "tie_word_embeddings": True,
        "text_config": {
            "model_type": "qwen3_5_text",
            "vocab_size": 248320,
            "hidden_size": 1024,
            "intermediate_size": 3584,
            "num_hidden_layers": 24,
            "num_attention_heads": 8,
            "num_key_value_heads": 2,
            "head_dim": 256,
            "layer_types": (["linear_attention"] * 3 + ["full_attention"]) * 6,
            "linear_conv_kernel_dim": 4,
            "linear_key_head_dim": 128,
            "linear_value_head_dim": 128,
            "linear_num_key_heads": 16,
            "linear_num_value_heads": 16,
            "max_position_embeddings": 262144,
            "rms_norm_eps": 1e-6,
            "rope_parameters": {
                "rope_type": "default",
                "rope_theta": 1e7,
                "partial_rotary_factor": 0.25,
                "mrope_section": [11, 11, 10],
                "mrope_interleaved": True,
            },
            "tie_word_embeddings": True,
        },
    },
    "LFM2-350M": {
        "model_type": "lfm2",
        "architectures": ["Lfm2ForCausalLM"],
        "vocab_size": 65536,
        "hidden_size": 1024,
        "intermediate_size": 6656,
        "block_ff_dim": 6656,
        "block_auto_adjust_ff_dim": True,
        "block_ffn_dim_multiplier": 1.0,
        "block_multiple_of": 256,
        "num_hidden_layers": 16,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "layer_types": [
            "full_attention" if index in (2, 5, 8, 10, 12, 14) else "conv" for index in range(16)
        ],
        "conv_L_cache": 3,
        "max_position_embeddings": 128000,
        "norm_eps": 1e-5,
        "rope_theta": 1e6,
        "tie_word_embeddings": True,
    },
}


def write_checkpoint(folder: Path, config: dict[str, Any]) -> int:
    """In bf16, a thousand rows at a time. Returns the number of parameters."""
    (folder / "config.json").write_text(json.dumps(config))
    architecture = describe(config, "config.json")
    skipped = "head.weight" if architecture.spec.tied else None
    places = {at.names[0]: at for name, at in architecture.locations.items() if name != skipped}
    header, end = {"__metadata__": {"format": "pt"}}, 0
    for name, at in places.items():
        start, end = end, end + 2 * prod(at.shape)
        header[name] = {"dtype": "BF16", "shape": at.shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)

    random = np.random.default_rng(0)
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for at in places.values():
            rows, *columns = at.shape
            spread, mean = 0.5 if columns[1:] else 0.02, int(not (columns or at.less_one))
            for start in range(0, rows, 1000):
                noise = random.standard_normal((min(rows - start, 1000), *columns), np.float32)
                file.write((spread * noise + mean).astype(ml_dtypes.bfloat16))
    return end // 2


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=SHAPES)
    folder = STORE / "shapes" / parser.parse_args().name
    if not folder.exists():
        with atomic_folder(folder) as draft:
            ends = {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 2}
            write_checkpoint(draft, SHAPES[folder.name] | ends)
            for file in locate(MODEL).text_folder().glob("tokenizer*"):  # The peers want one.
                shutil.copyfile(file, draft / file.name)
    print(folder)


if __name__ == "__main__":
    main()
