"""Decoders of fused operators, laid out as onnxruntime-genai's builder lays them out.

Their weights are random, and their reference is ONNX Runtime on the same file.
"""

import json
from dataclasses import dataclass

import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

HEADS, KV_HEADS, HEAD_SIZE = 6, 2, 16


@dataclass(frozen=True, kw_only=True)
class Form:
    bits: int = 0
    """Or none, for MatMul."""
    block: int = 32
    zero_points: bool = False
    accuracy_level: int = 0
    dtype: type = np.float32
    scales: type = np.float32
    """What the scales can be held in without rounding."""
    packed: bool = True
    """One projection gives queries, keys and values, and attention rotates them."""
    tied: bool = False
    """The embedding is looked up in the head's quantised matrix."""
    windows: tuple[int, ...] = (-1, -1)
    """One for each layer."""
    cap: float = 0.0
    switch: int = 0
    """A longer sequence takes other rotary tables, as with LongRoPE."""
    length: int = 256
    vocab_size: int = 203
    width: int = 72
    mlp_width: int = 136


def write(folder, seed=0, **fields):
    """Write an export to a folder, which is returned."""
    form = Form(**fields)
    folder.mkdir(parents=True, exist_ok=True)
    model = _Builder(form, seed).model()
    onnx.save(model, folder / "model.onnx", save_as_external_data=True, location="model.onnx.data")
    config = {"model": {"context_length": form.length, "decoder": {"head_size": HEAD_SIZE}}}
    (folder / "genai_config.json").write_text(json.dumps(config))
    return folder


def original_logits(folder, ids, *, exact=True):
    """What ONNX Runtime makes of a prompt. If `exact`, it does not round the inputs of products."""
    model = onnx.load(folder / "model.onnx")
    for attribute in (each for node in model.graph.node for each in node.attribute):
        if exact and attribute.name == "accuracy_level":
            attribute.i = 0
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.enable_mem_reuse = False
    session = onnxruntime.InferenceSession(
        model.SerializeToString(), options, providers=["CPUExecutionProvider"]
    )
    steps = {"input_ids": ids, "attention_mask": [1] * len(ids), "position_ids": range(len(ids))}
    feeds = {}
    for given in session.get_inputs():
        if given.name in steps:
            feeds[given.name] = np.array([steps[given.name]], np.int64)
        else:
            _, heads, _, size = given.shape
            if not isinstance(size, int):
                config = json.loads((folder / "genai_config.json").read_text())
                size = config["model"]["decoder"]["head_size"]
            dtype = np.float16 if "16" in given.type else np.float32
            feeds[given.name] = np.zeros((1, heads, 0, size), dtype)
    return session.run(["logits"], feeds)[0][0].astype(np.float32)


class _Builder:
    def __init__(self, form, seed):
        self.form, self.random = form, np.random.default_rng(seed)
        self.kind = helper.np_dtype_to_tensor_dtype(np.dtype(form.dtype))
        self.nodes, self.tensors = [], []

    def model(self):
        form = self.form
        lengths = self.node("ReduceSum", "attention_mask", self.constant([1]), keepdims=0)
        last = self.node("Cast", self.node("Sub", lengths, self.constant(1)), to=TensorProto.INT32)
        total = self.node("Gather", self.node("Shape", "attention_mask"), self.constant(1))
        self.lengths = last, self.node("Cast", total, to=TensorProto.INT32)
        self.tables = self.rotary_tables(total)

        head = self.matrix(form.width, form.vocab_size)
        x = self.embed(head)
        normed = self.node("SimplifiedLayerNormalization", x, self.gain(), axis=-1, epsilon=1e-5)
        for index, window in enumerate(form.windows):
            normed, x = self.add_and_norm(x, self.attention(normed, index, window))
            gate, up = (self.linear(normed, form.width, form.mlp_width) for _ in range(2))
            hidden = self.node("Mul", self.node("Mul", gate, self.node("Sigmoid", gate)), up)
            normed, x = self.add_and_norm(x, self.linear(hidden, form.mlp_width, form.width))
        self.linear(normed, form.width, form.vocab_size, head)
        self.nodes[-1].output[0] = "logits"

        declare = helper.make_tensor_value_info
        caches = [f"{i}.{kind}" for i in range(len(form.windows)) for kind in ("key", "value")]
        steps = {"input_ids": "new", "attention_mask": "total"}
        steps |= {} if form.packed else {"position_ids": "new"}
        inputs = [declare(name, TensorProto.INT64, ["batch", n]) for name, n in steps.items()]
        outputs = [declare("logits", self.kind, ["batch", "new", form.vocab_size])]
        for ports, way, n in ((inputs, "past_key_values", "past"), (outputs, "present", "total")):
            shape = ["batch", KV_HEADS, n, HEAD_SIZE]
            ports += [declare(f"{way}.{name}", self.kind, shape) for name in caches]
        opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
        graph = helper.make_graph(self.nodes, "decoder", inputs, outputs, self.tensors)
        return helper.make_model(graph, opset_imports=opsets, ir_version=10)

    def node(self, op, *inputs, outputs=None, **attributes):
        name = f"{op}.{len(self.nodes)}"
        standard = op == "SimplifiedLayerNormalization" or (onnx.defs.has(op) and "Rot" not in op)
        domain = "" if standard else "com.microsoft"
        outputs = [name, *(outputs or [])]
        self.nodes.append(helper.make_node(op, inputs, outputs, name, domain=domain, **attributes))
        return name

    def constant(self, values):
        values = np.asarray(values)
        values = values.astype(self.form.dtype) if values.dtype.kind == "f" else values
        self.tensors.append(numpy_helper.from_array(values, f"tensor.{len(self.tensors)}"))
        return self.tensors[-1].name

    def gain(self):
        return self.constant(self.random.normal(1, 0.2, self.form.width))

    def matrix(self, inputs, outputs):
        form, spread = self.form, 1.3 / inputs**0.5
        if not form.bits:
            values = self.random.standard_normal((inputs, outputs), np.float32)
            return [self.constant(values * spread)]
        blocks = -(-inputs // form.block)
        shape = outputs, blocks, form.block * form.bits // 8
        scales = self.random.uniform(0.5, 1.5, shape[:2]) * self.random.choice([-1, 1], shape[:2])
        scales = (scales * spread * 3 / 2**form.bits).astype(form.scales)
        parts = [self.random.integers(256, size=shape, dtype=np.uint8), scales]
        if form.zero_points:
            shape = outputs, -(-blocks * form.bits // 8)
            parts.append(self.random.integers(256, size=shape, dtype=np.uint8))
        return [self.constant(part) for part in parts]

    def linear(self, x, inputs, outputs, matrix=None):
        form, matrix = self.form, matrix or self.matrix(inputs, outputs)
        if not form.bits:
            return self.node("MatMul", x, *matrix)
        sizes = {"K": inputs, "N": outputs, "bits": form.bits, "block_size": form.block}
        return self.node("MatMulNBits", x, *matrix, accuracy_level=form.accuracy_level, **sizes)

    def embed(self, head):
        form = self.form
        if not form.tied:
            table = self.random.standard_normal((form.vocab_size, form.width), np.float32)
            return self.node("Gather", self.constant(table), "input_ids")
        table = self.node("Reshape", head[0], self.constant([form.vocab_size, -1]))
        sizes = {"bits": form.bits, "block_size": form.block, "quantize_axis": 1}
        return self.node("GatherBlockQuantized", table, "input_ids", *head[1:], **sizes)

    def add_and_norm(self, x, added):
        outputs = ["", "", f"sum.{len(self.nodes)}"]
        op = "SkipSimplifiedLayerNormalization"
        return self.node(op, x, added, self.gain(), outputs=outputs, epsilon=1e-5), outputs[-1]

    def rotary_tables(self, total):
        form = self.form

        def tables(rows, factors=1.0, scale=1.0):
            frequencies = 1e4 ** -(np.arange(0, HEAD_SIZE, 2) / HEAD_SIZE) / factors
            angles = np.outer(np.arange(rows, dtype=np.float32), frequencies.astype(np.float32))
            return [(wave(angles) * scale).astype(form.dtype) for wave in (np.cos, np.sin)]

        if not form.switch:
            return [self.constant(table) for table in tables(form.length)]
        branches, steps = {}, np.arange(HEAD_SIZE // 2)
        sides = {"then": (form.length, 1.5 + 2 * steps), "else": (form.switch, 1 + 0.1 * steps)}
        for side, shape in sides.items():
            names = [f"{side}.cos", f"{side}.sin"]
            nodes = [
                helper.make_node("Constant", [], [name], value=numpy_helper.from_array(table))
                for name, table in zip(names, tables(*shape, 1.19), strict=True)
            ]
            outputs = [helper.make_tensor_value_info(name, self.kind, None) for name in names]
            branches[f"{side}_branch"] = helper.make_graph(nodes, side, [], outputs)
        is_long = self.node("Greater", total, self.constant(form.switch))
        return [self.node("If", is_long, outputs=["sin"], **branches), "sin"]

    def attention(self, x, index, window):
        form, sizes = self.form, [heads * HEAD_SIZE for heads in (HEADS, KV_HEADS, KV_HEADS)]
        if form.packed:
            qkv = [self.linear(x, form.width, sum(sizes)), "", ""]
        else:
            qkv = [self.linear(x, form.width, size) for size in sizes]
            for i in (0, 1):
                qkv[i] = self.node("RotaryEmbedding", qkv[i], "position_ids", *self.tables)
        attended = self.node(
            "GroupQueryAttention",
            *qkv,
            *(f"past_key_values.{index}.{kind}" for kind in ("key", "value")),
            *self.lengths,
            *self.tables * form.packed,
            outputs=[f"present.{index}.{kind}" for kind in ("key", "value")],
            num_heads=HEADS,
            kv_num_heads=KV_HEADS,
            scale=0.2,
            local_window_size=window,
            softcap=form.cap,
            do_rotary=int(form.packed),
        )
        return self.linear(attended, sizes[0], form.width)
