"""Operators on flows, as terms. Fused ones are taken apart, so that one pattern fits every form.

As in operators.py, an input or attribute that is not implemented is a TypeError.
"""

from functools import partial
from typing import Any

import numpy as np
from onnx import TensorProto

from kvdecode.exports.rewriting.flows import Flow, Known, elementwise, joined
from kvdecode.exports.rewriting.matrices import Dense, Integers, Quantised
from kvdecode.exports.rewriting.operators import FLOAT_DTYPES, Operators
from kvdecode.exports.rewriting.refusal import require
from kvdecode.weights.rows import Array

_FLOATS = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.BFLOAT16, TensorProto.DOUBLE)
_ELEMENTWISE = {"Add", "Sub", "Mul", "Div", "Neg", "Pow", "Sqrt", "Reciprocal", "Max", "Where"}
_ELEMENTWISE |= {"IsNaN", "Tanh", "Erf", "Sigmoid", "Relu"}
_INT8_ARITHMETIC = 4


def _cast(x: Flow, *, to: int, saturate: int = 1) -> Flow:
    wide_integer = to in (TensorProto.INT32, TensorProto.INT64)
    ledger = x.ledger
    require(to in _FLOATS or (wide_integer and (ledger.hollow or x.term.op == "Ids")), "it rounds")
    return x


def _weight(given: Known) -> Any:
    require(isinstance(given, Known) and not given.varies, "its weights are not constant")
    return given.values


def _dense(values: Array) -> Dense:
    require(values.ndim == 2 and values.dtype in FLOAT_DTYPES, "its weights are not a matrix")
    return Dense(values)


def _biased(x: Flow, bias: Known | None) -> Flow:
    return x if bias is None else elementwise("Add", x, bias)


def _linear(x: Flow, matrix: Dense | Quantised) -> Flow:
    require(x.shape[-1] == matrix.shape[1], "its weights do not fit its input")
    return x.ledger.term("Linear", (*x.shape[:-1], matrix.shape[0]), x, detail=matrix)


def _lookup(ids: Flow, matrix: Dense | Quantised) -> Flow:
    return ids.ledger.term("Lookup", (*ids.shape, matrix.shape[1]), ids, detail=matrix)


def _matmul(a: Flow, b: Flow | Known) -> Flow:
    if isinstance(b, Known):
        return _linear(a, _dense(_weight(b).T))
    batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    left, right = a.broadcast(*batch, *a.shape[-2:]), b.broadcast(*batch, *b.shape[-2:])
    return a.ledger.term("Product", (*batch, a.shape[-2], b.shape[-1]), left, right.swap(-1, -2))


def _gemm(x: Flow, weights: Known, bias: Known | None = None, **attributes: float) -> Flow:
    values = _weight(weights)
    matrix = _dense(values if attributes.pop("transB", 0) else values.T)
    require(attributes.items() <= {("alpha", 1), ("beta", 1), ("transA", 0)}, "it scales")
    return _biased(_linear(x, matrix), bias)


def _matmul_n_bits(
    x: Flow,
    values: Known,
    scales: Known,
    zeros: Known | None = None,
    groups: Known | None = None,
    bias: Known | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
) -> Flow:
    in_order = groups is None or np.array_equal(_weight(groups)[:K], np.arange(K) // block_size)
    require(in_order, "its inputs are grouped out of order")
    require(zeros is None or _weight(zeros).dtype == np.uint8, "its zero points are not integers")
    matrix = Quantised(
        shape=(N, K),
        values=Integers(_weight(values).reshape(N, -1), bits),
        scales=_weight(scales).reshape(N, -1),
        zeros=Integers(_weight(zeros).reshape(N, -1), bits) if zeros else None,
        block=block_size,
        rounds_inputs=accuracy_level == _INT8_ARITHMETIC,
    )
    return _biased(_linear(x, matrix), bias)


def _gather(table: Known, ids: Flow, *, axis: int = 0) -> Flow:
    require(axis == 0, "it does not pick rows")
    return _lookup(ids, _dense(_weight(table)))


def _gather_block_quantized(
    table: Known,
    ids: Flow,
    scales: Known,
    zeros: Known | None = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Flow:
    require(gather_axis == 0 and quantize_axis in (1, -1), "it does not pick rows")
    values = _weight(table)
    points: Any = _weight(zeros) if zeros else None
    if not isinstance(values, Integers):
        values, points = Integers(values, bits), Integers(points, bits) if zeros else None
    elif points is None and not values.signed:
        points = Integers(np.broadcast_to(np.uint8(0), values.packed.shape), 4)
    rows, size = values.packed.shape
    matrix = Quantised(
        shape=(rows, size * 8 // values.bits),
        values=values,
        scales=_weight(scales).reshape(rows, -1),
        zeros=points,
        block=block_size,
    )
    return _lookup(ids, matrix)


def _check_last_axis(x: Flow, axis: Any) -> None:
    require(np.ravel(axis).tolist() in ([-1], [len(x.shape) - 1]), "it is not along the last axis")


def _mean(x: Flow, axes: Any = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Flow:
    _check_last_axis(x, _weight(axes) if isinstance(axes, Known) else axes)
    return x.ledger.term("Mean", x.shape[:-1] + (1,) * keepdims, x)


def _softmax(x: Flow, *, axis: int = -1) -> Flow:
    _check_last_axis(x, axis)
    return elementwise("Softmax", x)


def _norm(
    centres: bool,
    x: Flow,
    gain: Known,
    bias: Known | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Flow:
    _check_last_axis(x, axis)
    if centres:
        x = elementwise("Sub", x, _mean(x, -1))
    size = elementwise("Sqrt", elementwise("Add", _mean(elementwise("Pow", x, 2), -1), epsilon))
    return _biased(elementwise("Mul", elementwise("Div", x, size), gain), bias)


def _skip_norm(
    centres: bool, x: Flow, skip: Flow, gain: Known, *biases: Known | None, epsilon: float = 1e-12
) -> list[Flow | None]:
    shift, bias = (*biases, None, None)[:2] if centres else (None, (*biases, None)[0])
    total = elementwise("Add", _biased(x, bias), skip)
    return [_norm(centres, total, gain, shift, epsilon=epsilon), None, None, total]


def _gelu(x: Flow, *, approximate: bytes = b"none") -> Flow:
    return elementwise({b"none": "Gelu", b"tanh": "FastGelu"}[approximate], x)


def _quick_gelu(x: Flow, *, alpha: float = 1.702) -> Flow:
    return elementwise("Mul", x, elementwise("Sigmoid", elementwise("Mul", x, alpha)))


def _split_heads(x: Flow, heads: int) -> Flow:
    """[batch, tokens, width] to [batch, heads, tokens, head size]."""
    return x.reshape(*x.shape[:2], heads, -1).swap(1, 2)


def _rotated(x: Flow, positions: Known, cos: Known, sin: Known, pairs: int) -> Flow:
    def wave(table: Known) -> Known:
        return Known(lambda: table.values[positions.values, :pairs], varies=True)

    first, second, cosines, sines = x[..., :pairs], x[..., pairs : 2 * pairs], wave(cos), wave(sin)
    low = elementwise("Sub", elementwise("Mul", first, cosines), elementwise("Mul", second, sines))
    high = elementwise("Add", elementwise("Mul", second, cosines), elementwise("Mul", first, sines))
    return joined(low, high, x[..., 2 * pairs :], axis=-1)


def _rotary_embedding(
    x: Flow,
    positions: Known,
    cos: Known,
    sin: Known,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Flow:
    require(not interleaved, "it turns neighbouring dimensions")
    pairs = rotary_embedding_dim // 2 or cos.values.shape[1]
    if len(x.shape) == 4:
        return _rotated(x, positions, cos, sin, pairs)
    heads = num_heads if rotary_embedding_dim else x.shape[2] // (2 * pairs)
    return _rotated(_split_heads(x, heads), positions, cos, sin, pairs).swap(1, 2).reshape(*x.shape)


def _attend(q: Flow, k: Flow, v: Flow, masks: list[Known], scale: float, cap: float = 0) -> Flow:
    """The inputs are [batch, heads, tokens, head size], and the result has its heads joined."""
    batch, heads, new, size = q.shape
    grouped = q.reshape(batch, k.shape[1], -1, new, size)
    scores = _matmul(grouped, k[:, :, None].swap(-1, -2)).reshape(batch, heads, new, -1)
    scores = elementwise("Mul", scores, scale or size**-0.5)
    if cap:
        scores = elementwise("Mul", elementwise("Tanh", elementwise("Div", scores, cap)), cap)
    for mask in masks:
        scores = elementwise("Add", scores, mask)
    mixed = _matmul(_softmax(scores).reshape(*grouped.shape[:-1], -1), v[:, :, None])
    return mixed.reshape(batch, heads, new, -1).swap(1, 2).reshape(batch, new, -1)


def _causal_mask(positions: Array, total: int, window: int = -1) -> Array:
    age = positions[:, None] - np.arange(total)
    return np.where((age >= 0) & ((age < window) | (window < 0)), np.float32(0), -np.inf)


def _group_query_attention(
    q: Flow,
    k: Flow | None,
    v: Flow | None,
    past_k: Flow,
    past_v: Flow,
    last: Known,
    total: Known,
    cos: Known | None = None,
    sin: Known | None = None,
    position_ids: Known | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    scale: float = 0,
    local_window_size: int = -1,
    softcap: float = 0,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    smooth_softmax: int = 0,
    sliding_window_cache: int = 0,
) -> list[Flow]:
    require(not (do_rotary and rotary_interleaved), "it turns neighbouring dimensions")
    require(smooth_softmax != 1, "its softmax is smoothed")
    new = q.shape[1]
    if k is None or v is None:
        all_heads, values = _split_heads(q, num_heads + 2 * kv_num_heads), num_heads + kv_num_heads
        q, k, v = all_heads[:, :num_heads], all_heads[:, num_heads:values], all_heads[:, values:]
    else:
        q = _split_heads(q, num_heads)
        k, v = _split_heads(k, kv_num_heads), _split_heads(v, kv_num_heads)
    positions = Known(lambda: np.arange(1 - new, 1) + last.values.item())
    if do_rotary and cos and sin:
        pairs = cos.values.shape[1]
        q, k = (_rotated(x, position_ids or positions, cos, sin, pairs) for x in (q, k))
    k, v = joined(past_k, k, axis=2), joined(past_v, v, axis=2)
    mask = Known(
        lambda: _causal_mask(positions.values, total.values.item(), local_window_size), varies=True
    )
    return [_attend(q, k, v, [mask], scale, softcap), k, v]


def _multi_head_attention(
    q: Flow,
    k: Flow,
    v: Flow,
    bias: None,
    padding: None,
    mask: Known | None,
    past_k: Flow | None = None,
    past_v: Flow | None = None,
    *,
    num_heads: int,
    scale: float = 0,
    unidirectional: int = 0,
) -> list[Flow]:
    require(bias is None and padding is None, "it has a bias or a padding mask")
    q, k, v = (x if len(x.shape) == 4 else _split_heads(x, num_heads) for x in (q, k, v))
    if past_k and past_v:
        k, v = joined(past_k, k, axis=2), joined(past_v, v, axis=2)
    masks, new, total = [mask] if mask else [], q.shape[2], k.shape[2]
    if unidirectional:
        masks.append(Known(lambda: _causal_mask(np.arange(total - new, total), total), varies=True))
    return [_attend(q, k, v, masks, scale), k, v]


LOWERINGS: Operators = {
    **{op: partial(elementwise, op) for op in _ELEMENTWISE},
    "Cast": _cast,
    "Concat": joined,
    "Gather": _gather,
    "Gelu": _gelu,
    "Gemm": _gemm,
    "LayerNormalization": partial(_norm, True),
    "MatMul": _matmul,
    "ReduceMean": _mean,
    "RMSNormalization": partial(_norm, False),
    "SimplifiedLayerNormalization": partial(_norm, False),
    "Softmax": _softmax,
    "com.microsoft.BiasGelu": lambda x, bias: _gelu(_biased(x, bias)),
    "com.microsoft.FastGelu": lambda x, bias=None: elementwise("FastGelu", _biased(x, bias)),
    "com.microsoft.GatherBlockQuantized": _gather_block_quantized,
    "com.microsoft.Gelu": _gelu,
    "com.microsoft.GroupQueryAttention": _group_query_attention,
    "com.microsoft.MatMulNBits": _matmul_n_bits,
    "com.microsoft.MultiHeadAttention": _multi_head_attention,
    "com.microsoft.QuickGelu": _quick_gelu,
    "com.microsoft.RotaryEmbedding": _rotary_embedding,
    "com.microsoft.SkipLayerNormalization": partial(_skip_norm, True),
    "com.microsoft.SkipSimplifiedLayerNormalization": partial(_skip_norm, False),
}
