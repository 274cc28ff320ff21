"""A spec that no family has, in which every block is unlike the others. The back ends agree."""

import numpy as np
import pytest

from kvdecode.graphs import cpu
from kvdecode.graphs.manifest import Manifest
from kvdecode.models.parts import Attention, Mlp
from kvdecode.models.rotary import Rotary
from kvdecode.models.spec import Block, Spec
from kvdecode.runtime import Options, Row, open_built
from kvdecode.weights.calibration.numpy_ops import NumpyOps
from kvdecode.weights.calibration.threads import workers
from kvdecode.weights.formats import FP32
from kvdecode.weights.rows import Rows

BLOCKS = (
    Block(
        Attention(heads=4, kv_heads=1, head_size=16, scale=0.3, rotary=Rotary((1, 0.5)), window=9),
        Mlp(width=50, activation="silu"),
        post_norms=True,
    ),
    Block(
        Attention(heads=3, kv_heads=3, head_size=40, scale=0.1, qk_norm=True, output_bias=True),
        Mlp(width=21, activation="relu", gated=False, bias=True),
        residual_scale=0.5,
    ),
    Block(
        Attention(heads=2, kv_heads=2, head_size=8, scale=0.4, rotary=Rotary((0.25,), 1.5)),
        Mlp(width=33, activation="gelu_tanh"),
        parallel=True,
    ),
)
IDS = np.random.default_rng(0).integers(0, 90, 50).tolist()


class RandomWeights:
    spec = Spec(
        vocab_size=90, width=28, max_length=64, blocks=BLOCKS, norm="rms", epsilon=1e-5, tied=False
    )
    precision, shapes = "fp32", spec.shapes()

    def __init__(self):
        random = np.random.default_rng(0)
        self.values = {
            name: random.normal(len(shape) == 1, 0.25, shape).astype(np.float32)
            for name, shape in self.shapes.items()
        }
        self.vector = self.values.get

    def fingerprint(self):
        return "0" * 64

    def format(self, name):
        return FP32

    def rows(self, name, start, stop):
        return Rows(FP32, self.values[name][start:stop])


@pytest.fixture
def runner(tmp_path):
    cpu.write(RandomWeights(), tmp_path)
    return open_built(tmp_path, Options(max_batch=1, threads=2))


def test_the_cpu_computes_what_numpy_does_through_a_saved_state(runner):
    weights = RandomWeights()
    with workers(1) as run:
        ops = NumpyOps(
            weights, [IDS], run, lambda _, of, __: [weights.values[m.weight] for m in of]
        )
        expected = ops.evaluate(weights.spec.forward(ops))

    runner.step([Row(IDS[:37], 0, [0, 1], 37)])
    np.testing.assert_allclose(runner.logits[:37], expected[:37], atol=1e-4)
    assert runner.write_kv(Row([], 37, [5, 3], 0), runner.read_kv(Row([], 37, [0, 1], 0)))
    runner.step([Row(IDS[37:], 37, [5, 3], 13)])
    np.testing.assert_allclose(runner.logits[:13], expected[37:], atol=1e-4)


def test_each_layer_declares_its_own_state(runner, tmp_path):
    caches = Manifest.read(tmp_path).graphs["fp32"].caches
    declared = [(*cache.shape[-2:], cache.window) for cache in caches]
    assert declared == [(1, 16, 9), (3, 40, None), (2, 8, None)]
    assert runner.token_bytes == 2 * 4 * (16 + 3 * 48 + 2 * 16)  # heads are padded to 16
