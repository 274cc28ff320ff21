"""Choose among a model's ONNX files, by what their names say.

Names are all there is to go by before a download. They follow the habits of optimum
(`decoder_model_merged.onnx`), transformers.js (`onnx/model_q4.onnx`) and onnxruntime-genai
(`cpu_and_mobile/cpu-int4-rtn-block-32/model.onnx`).
"""

import re
from collections.abc import Collection
from pathlib import PurePosixPath

_WITH_PAST = "_with_past"
# Narrowest first: "int4-fp16" has 4-bit weights. Within a precision, the best on a CPU first.
_LABELS = {
    "int2": ("int2", "q2", "q2f16"),
    "int4": ("int4", "q4", "uint4", "4bit", "q4f16", "bnb4"),
    "int8": ("quantized", "int8", "q8", "qint8", "uint8", "quint8", "8bit", "quant", "q8f16"),
    "fp16": ("fp16", "f16", "float16"),
    "bf16": ("bf16", "bfloat16"),
    "fp32": ("fp32", "f32", "float32"),
}
_ON_CPU = ("fp32", "fp16", "int8", "int4", "bf16", "int2")
_ON_GPU = ("fp16", "bf16", "fp32", "int8", "int4", "int2")
_DEVICES = {
    "cpu": {"cpu"},
    "cuda": {"cuda", "gpu"},
    "webgpu": {"webgpu", "web", "gpu"},
    "other": {"directml", "dml", "npu", "qnn", "openvino", "rocm", "tensorrt", "trt"},
}
_EMBEDDING = {"embed", "embedding", "embeddings"}
_OTHER_PARTS = {*_EMBEDDING, "encoder", "vision", "image", "audio", "speech"}
_FORMS = ("decoder_model_merged", "model", "decoder_with_past", "decoder")


def choices(graphs: Collection[str]) -> list[str]:
    """One name for each decoder. A two-file decoder goes by the file with a past."""
    whole = {pair(name, graphs)[0] for name in graphs}
    decoders = [name for name in whole if not _OTHER_PARTS & _words(PurePosixPath(name).name)]
    return sorted(decoders or whole)


def pair(name: str, graphs: Collection[str]) -> tuple[str, str | None]:
    """The graph that decodes and, if either file of a two-file decoder is named, its starter."""
    for other in graphs:
        folder, slash, file = other.rpartition("/")
        start = folder + slash + file.replace(_WITH_PAST, "", 1)
        if start != other and start in graphs and name in (start, other):
            return other, start
    return name, None


def embedding(name: str, graphs: Collection[str]) -> str | None:
    """The graph beside a decoder that embeds its tokens: of its precision, or else the widest."""
    folder = PurePosixPath(name).parent
    words = {n: _words(PurePosixPath(n).name) for n in graphs if PurePosixPath(n).parent == folder}
    found = [n for n in words if n != name and words[n] & _OTHER_PARTS <= _EMBEDDING]
    found = [n for n in found if words[n] & _EMBEDDING]

    def rank(other: str) -> tuple[bool, int, int, str]:
        precision = label(other)[0] or "fp32"
        return label(other) != label(name), _ON_CPU.index(precision), len(words[other]), other

    return min(found, key=rank, default=None)


def named(variant: str, graphs: Collection[str]) -> list[str]:
    """The graphs that a file name, a folder, or a suffix such as "q4" stands for."""
    variant = PurePosixPath(variant).as_posix()
    ends = re.escape(variant)
    for pattern in (
        rf"^{ends}(\.onnx)?$",
        rf"^{ends}/",
        rf"/{ends}(\.onnx$|/|$)",
        rf"[_.-]{ends}\.onnx$",
    ):
        if found := [name for name in graphs if re.search(pattern, name)]:
            return sorted({pair(name, graphs)[0] for name in found})
    return []


def suitable(names: list[str], precision: str, device: str) -> list[str]:
    """Those that may be what was asked for. Another device's are a last resort."""
    own = _DEVICES.get(device, _DEVICES["cpu"])
    others = set().union(*_DEVICES.values()) - own
    names = [n for n in names if _words(n) & own or not _words(n) & others] or names
    if precision == "auto":
        return names
    labels = {name: label(name)[0] for name in names}
    # Beside labelled files, a plain name means fp32. Alone, only its graph can tell.
    plain = precision == "fp32" or not any(labels.values())
    return [name for name in names if labels[name] == precision or (plain and not labels[name])]


def best(names: list[str], device: str) -> list[str]:
    """Those that rank highest: one, unless the names give no reason to prefer any."""
    order = _ON_GPU if device in ("cuda", "webgpu") else _ON_CPU

    def rank(name: str) -> tuple[int, ...]:
        precision, flavour = label(name)
        file = PurePosixPath(name).name
        form = next((i for i, form in enumerate(_FORMS) if file.startswith(form)), len(_FORMS))
        return (
            order.index(precision or "fp32"),
            not _words(name) & _DEVICES.get(device, _DEVICES["cpu"]),
            flavour,
            form,
            "acc-level-4" not in name,  # int8 arithmetic, which is several times faster
            name.count("/"),
            len(_words(file)) if form < len(_FORMS) else 0,
        )

    top = min(map(rank, names))
    return [name for name in names if rank(name) == top]


def label(name: str) -> tuple[str | None, int]:
    """The precision that a name states, and how far down the list its word for it is."""
    words = _words(name)
    for precision, labels in _LABELS.items():
        for flavour, word in enumerate(labels):
            if word in words:
                return precision, flavour
    return None, 0


def _words(name: str) -> set[str]:
    return set(re.findall(r"[a-z0-9]+", name.lower()))
