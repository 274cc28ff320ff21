"""An export that WebGPU's fused attention would get wrong is fed in parts, or refused."""

import numpy as np
import onnx
import onnx.parser
import pytest
from device_pairs import Recording, ids, load

from kvdecode import DeviceError

pytestmark = pytest.mark.filterwarnings("ignore:.*has no KV cache")

_FUSED = "mixed{} = com.microsoft.MultiHeadAttention<num_heads=1, unidirectional=1>(q, k, v)"
_PLAIN = """k4 = Unsqueeze(k, second) present_key = Concat<axis=2>(past_key, k4)
    v4 = Unsqueeze(v, second) present_value = Concat<axis=2>(past_value, v4)
    keys = Transpose<perm=[0,1,3,2]>(present_key) q4 = Unsqueeze(q, second)
    products = MatMul(q4, keys) scores = Mul(products, scale) weights = Softmax(scores)
    heads = MatMul(weights, present_value) mixed = Squeeze(heads, second)"""


@pytest.fixture(autouse=True)
def _on_webgpu(device):
    if device != "webgpu":
        pytest.skip("These are WebGPU's limits.")


def write(path, attention, tokens="S"):
    def caches(way):
        ports = f", float[B,1,{way},16] {way}_key, float[B,1,{way},16] {way}_value"
        return ports * (f"{way}_key" in attention)

    model = onnx.parser.parse_model(f"""
        <ir_version: 8, opset_import: ["": 17, "com.microsoft": 1]>
        g (int64[B,{tokens}] input_ids {caches("past")})
            => (float[B,{tokens},256] logits {caches("present")})
            <int64[1] second = {{1}}, float scale = {{0.25}}> {{
            x = Gather(embedding, input_ids) q = MatMul(x, wq) k = MatMul(x, wk) v = MatMul(x, wv)
            {attention} h = Add(x, mixed) logits = MatMul(h, head) }}""")
    shapes = {"embedding": (256, 16), "head": (16, 256)} | dict.fromkeys(
        ["wq", "wk", "wv"], (16, 16)
    )
    random = np.random.default_rng(0)
    for name, shape in shapes.items():
        values = random.normal(0, 0.6, shape).astype(np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(values, name))
    onnx.save(model, path)
    return path.parent


def test_no_cache(pair, device, tmp_path):
    folder = write(tmp_path / "model.onnx", _FUSED.format(""))
    with pytest.raises(DeviceError, match=r"31 tokens.*no cache.*device='cpu'"):
        load(folder, device)
    pair(folder, max_length=31).check_batch(Recording(ids(29, 0), 2))


def test_a_fixed_number_of_tokens(device, tmp_path):
    folder = write(tmp_path / "model.onnx", _FUSED.format(""), tokens=32)
    with pytest.raises(DeviceError, match="always takes 32"):
        load(folder, device, max_length=8)


def test_fused_attention_only_in_the_graph_that_starts(pair, tmp_path):
    write(tmp_path / "decoder_model.onnx", _FUSED.format(", present_key, present_value"))
    folder = write(tmp_path / "decoder_with_past_model.onnx", _PLAIN, tokens=1)
    pair(folder, rewrite=False).check_batch(Recording(ids(70, 0), 2))


def test_a_cap_on_scores(device, exports, tmp_path):
    model = onnx.load(exports["shared"] / "model.onnx")
    for node in (node for node in model.graph.node if node.op_type == "GroupQueryAttention"):
        kept = [each for each in node.attribute if each.name != "softcap"]
        del node.attribute[:]
        node.attribute.extend([*kept, onnx.helper.make_attribute("softcap", 0.5)])
    onnx.save(model, tmp_path / "model.onnx")
    (tmp_path / "genai_config.json").write_text(
        (exports["shared"] / "genai_config.json").read_text()
    )
    with pytest.raises(DeviceError, match="ignores the cap"):
        load(tmp_path, device)
