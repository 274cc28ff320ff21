"""Which GGUF file a name and a variant mean, if they mean one."""

import os
import re
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

from kvdecode.errors import ModelError, RequestError
from kvdecode.files import Source, locate
from kvdecode.gguf_files.source import GgufSource, Needs

_WITH_VARIANT = re.compile(r"(.+):([^:]+)")
_HUB_ID = re.compile(r"\w[\w.-]*/[\w.-]+")
_SPLIT = re.compile(r"(.*)-(\d{5})-of-(\d{5})(\.gguf)", re.IGNORECASE)
_NOT_A_MODEL = re.compile(r"(^|/)(\._|mtp-)|mmproj|(^|/)imatrix[^/]*$|[-_.]imatrix\.gguf$", re.I)
_TYPE = re.compile(r"(?<![a-z\d])(UD-)?([IT]?Q\d|B?FP?\d\d|MXFP4)(_[a-z\d]+)*(?![a-z\d])", re.I)
_OTHER_MODELS = re.compile(
    r"(model\.safetensors(\.index\.json)?|kvdecode\.json|adapter_config\.json|.*\.(?i:onnx))"
)


def find_model(
    model: str | os.PathLike[str],
    revision: str | None = None,
    variant: str | None = None,
    needs: Needs = "both",
) -> tuple[Source, str | None]:
    """As `locate`, with GGUF files too. The variant comes back unless it chose one."""
    if variant is None and (both := _id_and_variant(model)):
        model, variant = both.groups()
    store = locate(model, revision)
    if store.graph is None:
        chosen = _choose(store, variant)
    else:
        chosen = None if store.graph.lower().endswith(".onnx") else store.graph
        if chosen and variant is not None:
            raise RequestError(f"{store.name} is one file, so it has no variants. Leave that out.")
    if chosen is None:
        return store, variant
    return GgufSource(store, _parts(store, chosen), needs), None


def find_text(name: str | os.PathLike[str]) -> Source:
    """What `tokenizer=` names. A tokenizer's own files win over GGUF files beside them."""
    if not _id_and_variant(name) and (store := locate(name)).graph is None:
        files = store.files()
        has_gguf = any(file.lower().endswith(".gguf") for file in files)
        if not has_gguf or "tokenizer.json" in files or "vocab.json" in files:
            return store
    return find_model(name, needs="tokenizer")[0]


def _id_and_variant(name: str | os.PathLike[str]) -> re.Match[str] | None:
    """`org/model:Q4_K_M`, as llama.cpp and Ollama write it, or the same with a folder."""
    if not isinstance(name, str) or os.path.lexists(name):
        return None
    both = _WITH_VARIANT.fullmatch(name)
    return both if both and (_HUB_ID.fullmatch(both[1]) or os.path.isdir(both[1])) else None  # noqa: PTH112


def _choose(store: Source, variant: str | None) -> str | None:
    files = store.files()
    found = [name for name in files if name.lower().endswith(".gguf")]
    others = [name for name in files if _OTHER_MODELS.fullmatch(name)]
    models = _models(name for name in found if not _NOT_A_MODEL.search(name)) or _models(found)
    if variant is None:
        if others or not models:
            return None
        matches = models
    elif isinstance(variant, str) and variant and models:
        matches = _models(name for name in found if name == variant) or _named(variant, models)
        graphs = [name for name in others if name.lower().endswith(".onnx")]
        if graphs and (not matches or any(variant in name for name in graphs)):
            return None
    else:
        return None
    if len(matches) == 1:
        return matches[0]
    problem = "has several GGUF files" if matches else "has no GGUF file"
    problem += f" of the variant {variant!r}" if variant else ""
    names = ", ".join(sorted(_shortest_name(name, models) for name in matches or models))
    cached = f" Only those that are cached can run: {store.cache_only}" if store.cache_only else ""
    raise ModelError(f"{store.name} {problem}. Set variant to one of these: {names}.{cached}")


def _models(names: Iterable[str]) -> list[str]:
    """Each once, by the name of its first part."""
    return sorted({_all_parts(name)[0] for name in names})


def _named(variant: str, models: list[str]) -> list[str]:
    """The closest kind of match wins: `Q4_K_M` is `UD-Q4_K_M` only if there is no plain one."""
    wanted = PurePosixPath(variant.lower())

    def rank(name: str) -> int | None:
        path, whole = PurePosixPath(name.lower()), PurePosixPath(_whole_name(name).lower())
        kind = _type_of(name).lower()
        ways = [
            [str(path), str(whole), str(whole.with_suffix(""))],
            [path.name, whole.name, whole.stem],
            [kind],
            [kind.removeprefix("ud-"), str(path.parent)],
            [whole.stem[mark.end() :] for mark in re.finditer(r"[-.]", whole.stem)],
        ]
        return next((index for index, way in enumerate(ways) if str(wanted) in way), None)

    ranks = {name: found for name in models if (found := rank(name)) is not None}
    return [name for name, found in ranks.items() if found == min(ranks.values())]


def _type_of(name: str) -> str:
    return ["", *(found[0] for found in _TYPE.finditer(_whole_name(name)))][-1]


def _shortest_name(name: str, models: list[str]) -> str:
    kind = _type_of(name)
    return kind if kind and _named(kind, models) == [name] else name


def _whole_name(name: str) -> str:
    return split[1] + split[4] if (split := _SPLIT.fullmatch(name)) else name


def _all_parts(name: str) -> list[str]:
    if not (split := _SPLIT.fullmatch(name)) or not 0 < int(split[2]) <= int(split[3]):
        return [name]
    start, end = name[: split.start(2)], name[split.end(2) :]
    return [f"{start}{index + 1:05}{end}" for index in range(int(split[3]))]


def _parts(store: Source, name: str) -> list[str]:
    parts = _all_parts(name)
    for part in parts:
        if store.folder and not Path(store.folder, part).exists() and len(parts) > 1:
            raise ModelError(
                f"{store.folder / part} is missing. The model is split into {len(parts)} files, "
                "and needs them all in one folder."
            )
    return parts
