"""A one-layer decoder whose rotary angles follow the length of a run, in any of many ways.

Its reference is ONNX Runtime on the same file, given all the ids at once.
"""

import json

import numpy as np
import onnx
import onnx.parser
import onnxruntime
from onnx import helper, numpy_helper

SHORT, LIMIT = 530, 700  # The switch lies beyond a prompt's first chunk.

LENGTHS = {
    "last position": "last = ReduceMax<keepdims=0>(position_ids) n = Add(last, one)",
    "final position": """final = Slice(position_ids, minus1, far, a1)
        last = ReduceMax<keepdims=0>(final) n = Add(last, one)""",
    "top position": """top, which = TopK(position_ids, a1)
        last = ReduceMax<keepdims=0>(top) n = Add(last, one)""",
    "mask width": "size = Shape(attention_mask) n = Gather(size, one)",
    "mask sum": "sums = ReduceSum(attention_mask, a1) n = ReduceMax<keepdims=0>(sums)",
    "whole mask's sum": "n = ReduceSum<keepdims=0>(attention_mask)",
    "cache size": "size = Shape(present_value) n = Gather(size, two)",
    "new tokens": "size = Shape(x) n = Gather(size, one)",
    "input": "n = Identity(total_sequence_length)",
    "past alone": "size = Shape(past_value) n = Gather(size, two)",
    "sum of positions": "n = ReduceSum<keepdims=0>(position_ids)",
}
"""Each computes `n`."""

_MIX = "more = Mul(share, gap) freq = Add(short, more)"
_NTK = """ratio = Div(wide, bound_f) scaled = Mul(ratio, four_f) stretch = Sub(scaled, three_f)
    slower = Pow(stretch, powers) ntk = Div(short, slower)"""
SWITCHES = {
    "where": "is_long = Greater(n, bound) freq = Where(is_long, long, short)",
    "reversed": "is_short = GreaterOrEqual(bound, n) freq = Where(is_short, short, long)",
    "if": """is_short = LessOrEqual(n, bound) freq = If(is_short) <
        then_branch = t () => (float[16] a) { a = Identity(short) },
        else_branch = e () => (float[16] b) { b = Identity(long) }>""",
    "clip": f"""nf = Cast<to=1>(n) over = Sub(nf, bound_f) share = Clip(over, zero_f, one_f)
        {_MIX}""",
    "scaled": f"""nf = Cast<to=1>(n) ratio = Mul(nf, inverse) steps = Floor(ratio)
        share = Sign(steps) {_MIX}""",
    "computed bound": """half = Div(bound, two) whole = Add(half, half) is_long = Less(whole, n)
        freq = Where(is_long, long, short)""",
    "table": """before = Sub(n, one) steps = Div(before, bound) side = Min(steps, one)
        freq = Gather(both, side)""",
    "any position": """far_on = GreaterOrEqual(position_ids, bound) flags = Cast<to=1>(far_on)
        share = ReduceMax<keepdims=0>(flags) """
    + _MIX,
    "table of positions": """flags = Gather(sides, position_ids)
        side = ReduceMax<keepdims=0>(flags) freq = Gather(both, side)""",
    "tail's size": """tail = Slice(attention_mask, bounds, far, a1) count = Size(tail)
        is_long = GreaterOrEqual(count, one) freq = Where(is_long, long, short)""",
    "tail's sum": """tail = Slice(attention_mask, bounds, far, a1) count = ReduceSum(tail)
        is_long = GreaterOrEqual(count, one) freq = Where(is_long, long, short)""",
    "scale alone": """is_long = Greater(n, bound) scale = Where(is_long, three_f, one_f)
        freq = Identity(short)""",
    "dynamic": f"most = Max(n, bound) wide = Cast<to=1>(most) {_NTK} freq = Identity(ntk)",
    "dynamic behind a test": f"""wide = Cast<to=1>(n) {_NTK} is_long = Greater(n, bound)
        freq = Where(is_long, ntk, short)""",
    "three sides": """is_long = Greater(n, bound) first = Where(is_long, long, short)
        is_longer = Greater(n, later) freq = Where(is_longer, gap, first)""",
    "a band": """is_long = Greater(n, bound) is_before = Less(n, later)
        inside = And(is_long, is_before) freq = Where(inside, long, short)""",
    "drift": "nf = Cast<to=1>(n) share = Mul(nf, slight) " + _MIX,
    "same on both sides": "is_long = Greater(n, bound) freq = Where(is_long, short, short)",
    "head size": """shape = Shape(q) head = Gather(shape, three) is_wide = Greater(head, bound)
        freq = Where(is_wide, long, short)""",
    "window": """start = Sub(at, bound) near = Greater(rank, start) allowed = And(visible, near)
        freq = Identity(short)""",
    "none": "freq = Identity(short)",
}
"""Each computes `freq`, and may compute `scale` and `allowed`."""

_LAYER = """
    x = Gather(embedding, input_ids) x4 = Unsqueeze(x, a1)
    q = MatMul(x4, wq) k = MatMul(x4, wk) v = MatMul(x4, wv)
    present_value = Concat<axis=2>({past}value, v)
    seen = CumSum(attention_mask, one) rank = Unsqueeze(seen, a12)
    at = Unsqueeze(position_ids, a13) upto = Add(at, one) causal = LessOrEqual(rank, upto)
    real = Cast<to=9>(attention_mask) real4 = Unsqueeze(real, a12) visible = And(causal, real4)
    {switch}
    place = Cast<to=1>(at) angle = Mul(place, freq) cos = Cos(angle) sin = Sin(angle)
    c = Mul(cos, scale) s = Mul(sin, scale)
    qc = Mul(q, c) qt = MatMul(q, turn) qs = Mul(qt, s) qr = Add(qc, qs)
    kc = Mul(k, c) kt = MatMul(k, turn) ks = Mul(kt, s) kr = Add(kc, ks)
    present_key = Concat<axis=2>({past}key, kr)
    keys = Transpose<perm=[0,1,3,2]>(present_key) scores = MatMul(qr, keys)
    masked = Where(allowed, scores, low) weights = Softmax<axis=-1>(masked)
    mixed = MatMul(weights, present_value) y = Squeeze(mixed, a1) h = Add(x, y)
    logits = MatMul(h, head_weights)
"""
_STEPS = "int64[B,S] input_ids, int64[B,T] attention_mask, int64[B,S] position_ids"
_PASTS = "float[B,1,P,16] past_key, float[B,1,P,16] past_value"
_RESULTS = "float[B,S,64] logits, float[B,1,T,16] present_key, float[B,1,T,16] present_value"


def write(folder, switch="where", length="last position", *, files="one", then=None, **options):
    """`files` is one, two, merged or uncached. `then` is another switch for the graph with a past.

    Returns a function from ids to all their logits.
    """
    folder.mkdir(exist_ok=True)
    config = options.get("config", {"max_position_embeddings": LIMIT})
    if config:
        (folder / "config.json").write_text(json.dumps(config))
    bound = options.get("bound", SHORT)
    start = _model(switch, length, bound, has_past=files == "one")
    main = _model(then or switch, length, bound, has_past=True)
    if files == "uncached":
        del start.graph.output[1:]
    saved = {
        "two": {"decoder_model": start, "decoder_with_past_model": main},
        "merged": {"model": _merged(start, main)} if files == "merged" else {},
    }.get(files, {"model": start})
    for name, model in saved.items():
        onnx.save(model, folder / f"{name}.onnx")

    quiet = onnxruntime.SessionOptions()
    quiet.intra_op_num_threads, quiet.log_severity_level = 1, 4
    session = onnxruntime.InferenceSession(
        start.SerializeToString(), quiet, providers=["CPUExecutionProvider"]
    )

    def whole(ids):
        none = np.zeros((1, 1, 0, 16), np.float32)
        values = {"input_ids": [ids], "attention_mask": [[1] * len(ids)]}
        values |= {"position_ids": [range(len(ids))], "total_sequence_length": len(ids)}
        feeds = {i.name: np.array(values.get(i.name, none)) for i in session.get_inputs()}
        return session.run(["logits"], feeds)[0][0]

    return whole


def _model(switch, length, bound, *, has_past):
    text = f"{LENGTHS[length]} {SWITCHES[switch]}"
    text += " scale = Identity(one_f)" * ("scale =" not in text)
    text += " allowed = Identity(visible)" * ("allowed =" not in text)
    body = _LAYER.format(switch=text, past="past_")
    if not has_past:
        body = body.replace("past_key, ", "").replace("past_value, ", "")
    inputs = [_STEPS, *["int64 total_sequence_length"] * (length == "input"), *[_PASTS] * has_past]
    graph = f"g ({', '.join(inputs)}) => ({_RESULTS}) {{{body}}}"
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> {graph}')
    model.graph.initializer.extend(
        numpy_helper.from_array(np.asarray(values), name) for name, values in _values(bound).items()
    )
    return model


def _values(bound):
    random, short = np.random.default_rng(0), np.tile(100.0 ** -(np.arange(8) / 8), 2)
    shapes = {"embedding": (64, 16), "head_weights": (16, 64)}
    shapes |= dict.fromkeys(("wq", "wk", "wv"), (16, 16))
    floats = {name: random.normal(0, 0.5, shape) for name, shape in shapes.items()}
    floats |= {"short": short, "long": short / 4, "gap": -0.75 * short, "both": [short, short / 4]}
    floats |= {"turn": np.eye(16, k=8) - np.eye(16, k=-8), "powers": np.tile(np.arange(8) / 7, 2)}
    floats |= {"low": -1e9, "bound_f": bound, "inverse": 1 / (bound + 0.5), "slight": 2e-5}
    floats |= {"zero_f": 0, "one_f": 1, "three_f": 3, "four_f": 4}
    whole = {"one": 1, "two": 2, "three": 3, "bound": bound, "later": bound + 60}
    whole |= {"a1": [1], "a12": [1, 2], "a13": [1, 3], "minus1": [-1], "far": [2**62]}
    whole |= {"bounds": [bound], "sides": (np.arange(4 * bound) >= bound).astype(np.int64)}
    return whole | {name: np.array(values, np.float32) for name, values in floats.items()}


def _merged(start, main):
    """As in optimum's, the two branches use the same names."""
    branches = {}
    for side, model in (("else_branch", start), ("then_branch", main)):
        names = [output.name for output in model.graph.output]
        copies = [helper.make_node("Identity", [name], [f"{name}/inner"]) for name in names]
        outputs = [helper.make_tensor_value_info(f"{name}/inner", 1, None) for name in names]
        branches[side] = helper.make_graph([*model.graph.node, *copies], side, [], outputs)
    names = ["lm_logits", "present.0.key", "present.0.value"]
    flag = helper.make_tensor_value_info("use_cache_branch", onnx.TensorProto.BOOL, [1])
    merged = onnx.ModelProto()
    merged.CopyFrom(main)
    for output, name in zip(merged.graph.output, names, strict=True):
        output.name = name
    del merged.graph.node[:]
    merged.graph.node.append(helper.make_node("If", [flag.name], names, **branches))
    merged.graph.input.append(flag)
    return merged
