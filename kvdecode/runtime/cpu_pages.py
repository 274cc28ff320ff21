"""Between the CPU's pages, which csrc/kernels/attention.h lays out, and KV as it is saved."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvdecode.graphs.signature import Cache
from kvdecode.runtime.runner import PAGE_TOKENS
from kvdecode.weights.formats import ROTATED_BLOCK
from kvdecode.weights.rotation import rotate

_LONGEST_KEY = 46_300  # see csrc/kernels/prepared.h


def views(cache: Cache, page: NDArray[np.uint8]) -> Iterator[tuple[str, NDArray[Any]]]:
    """Of a page that is not `paired`, with the tokens first."""
    layer, size = _layer(cache), cache.shape[-1]
    cells, scales = _planes(cache, page)
    if scales.size:
        yield f"key_scale.{layer}", scales[:, 0].T
        yield f"value_scale.{layer}", scales[:, 1].T
    keys = cells[:, 0].reshape(len(cells), -1, PAGE_TOKENS).transpose(2, 0, 1)
    values = cells[:, 1].reshape(len(cells), PAGE_TOKENS, -1).transpose(1, 0, 2)
    yield f"{'rotated_' * _is_rotated(cache)}key.{layer}", keys[:, :, :size]
    yield f"value.{layer}", values[:, :, :size]


def paired(cache: Cache, page: NDArray[np.uint8], *, undo: bool = False) -> NDArray[np.uint8]:
    """In a cache of integers, each two rows of a plane are interleaved."""
    if not cache.dtype.startswith("int"):
        return page
    cells, _ = _planes(cache, page := page.copy())
    for plane, width in enumerate((PAGE_TOKENS, cells.shape[2] // PAGE_TOKENS)):
        rows = cells[:, plane].reshape(-1, *((width, 2) if undo else (2, width)))
        cells[:, plane] = rows.swapaxes(1, 2).reshape(len(cells), -1)
    return page


def gains(caches: Sequence[Cache]) -> dict[str, NDArray[Any]]:
    """They are saved too, since another build of the model may guess others."""
    return {
        f"key_gains.{_layer(cache)}": np.array(cache.key_gains, np.float32)
        for cache in caches
        if cache.key_gains
    }


def adapted(caches: Sequence[Cache], kv: Mapping[str, NDArray[Any]]) -> dict[str, NDArray[Any]]:
    """Saved KV in the form that these caches hold, as far as it can be brought to that."""
    result = dict(kv)
    for cache in caches:
        if not np.array_equal(kv.get(f"key_gains.{_layer(cache)}", ()), cache.key_gains):
            result.pop(f"rotated_key.{_layer(cache)}", None)
        result |= _widened(cache, kv) if cache.dtype == "float16" else _rounded(cache, kv)
    return result


def _widened(cache: Cache, kv: Mapping[str, NDArray[Any]]) -> dict[str, NDArray[Any]]:
    """The layer's KV in int16, which is x86's default, as fp16, which is Arm's."""
    layer, made = _layer(cache), {}
    for kind in ("key", "value"):
        given, scales = kv.get(f"{kind}.{layer}"), kv.get(f"{kind}_scale.{layer}")
        if given is None or scales is None or given.dtype != np.int16:
            continue
        with np.errstate(all="ignore"):
            if given.ndim == 3 and scales.shape == given.shape[:2]:
                made[f"{kind}.{layer}"] = (given * scales[..., None]).astype(np.float16)
    return made


def _rounded(cache: Cache, kv: Mapping[str, NDArray[Any]]) -> dict[str, NDArray[Any]]:
    """What a cache of integers holds for its layer's KV in fp16, or in int8 that is not rotated."""
    layer, made = _layer(cache), {}
    for kind in ("key", "value"):
        given, scales = kv.get(f"{kind}.{layer}"), kv.get(f"{kind}_scale.{layer}")
        if given is None or given.shape[1:] != cache.shape[2:] or not given.size:
            continue
        if (given.dtype.name, cache.dtype) == ("float16", "int16"):
            values = given.astype(np.float32)
        elif kind == "key" and _is_rotated(cache) and given.dtype == np.int8:
            if scales is None or scales.shape != given.shape[:2]:
                continue
            values = given * scales[..., None].astype(np.float32)
            values *= np.reshape(cache.key_gains, values.shape[1:]) if cache.key_gains else 1
            for end in range(ROTATED_BLOCK, values.shape[2] + 1, ROTATED_BLOCK):
                block = values[..., end - ROTATED_BLOCK : end]
                block[:] = rotate(block).transpose(1, 2, 0)
        else:
            continue
        with np.errstate(all="ignore"):  # The scales carry on what is not finite.
            longest = np.linalg.norm(values, axis=2) / _LONGEST_KEY
            steps = np.maximum(abs(values).max(axis=2) / np.iinfo(cache.dtype).max, longest)
            levels = np.rint(values / np.where(steps > 0, steps, 1)[..., None]).astype(cache.dtype)
        made[f"{'rotated_' * _is_rotated(cache)}{kind}.{layer}"] = levels
        made[f"{kind}_scale.{layer}"] = steps
    return made


def _layer(cache: Cache) -> str:
    return cache.past.split(".")[1]


def _is_rotated(cache: Cache) -> bool:
    return cache.dtype == "int8" and (cache.shape[-1] >= ROTATED_BLOCK or bool(cache.key_gains))


def _planes(cache: Cache, page: NDArray[np.uint8]) -> tuple[NDArray[Any], NDArray[np.float32]]:
    """The cells and any scales, each as [KV heads, keys or values, ...]."""
    planes = page.reshape(cache.shape[-2], 2, -1)
    end = planes.shape[2] - 4 * PAGE_TOKENS * cache.dtype.startswith("int")
    return planes[..., :end].view(cache.dtype), planes[..., end:].view(np.float32)
