"""Which models a GPU's kernels can run, in which form, and with which settings."""

from collections.abc import Sequence
from dataclasses import replace

from onnx import NodeProto, helper

from kvdecode.errors import DeviceError
from kvdecode.graphs.manifest import GpuTarget
from kvdecode.models.modules import Slot
from kvdecode.models.parts import Attention, Recurrence
from kvdecode.models.spec import Spec

_FLASH_HEAD_SIZE = 256
_WEBGPU_KEY_SIZE = 256
_RECURRENT_SINCE = (1, 25)
_LARGE_HEADS_SINCE = (1, 27)
_INTEGER_GEMM_SINCE = (1, 30)
_INTEGER_GEMM_INPUTS = 64
_SANITIZER_OPTIONAL_SINCE = (1, 32)


def fitted(target: GpuTarget, spec: Spec) -> GpuTarget:
    """The target, in a form that is sound for this model. If there is none, a `DeviceError`."""
    if target.provider == "webgpu" and target.dtype == "bf16":
        raise DeviceError("WebGPU has no bf16. Use precision auto or fp16.")
    needs_shared = any(isinstance(state, Slot) for state in spec.states())
    if needs_shared:
        _require(target, _RECURRENT_SINCE, "Recurrent layers")
    for mixer in (block.mixer for block in spec.blocks):
        if isinstance(mixer, Attention):
            _check_attention(mixer, target)
            needs_shared |= not _can_be_paged(mixer, spec, target)
        elif isinstance(mixer, Recurrence):
            _check_scan(mixer, target)
    return replace(target, form="shared", bounds=False) if needs_shared else target


def session_settings(target: GpuTarget, nodes: Sequence[NodeProto]) -> dict[str, str]:
    settings = {}
    if target.form == "paged" and target.fuses_from(_SANITIZER_OPTIONAL_SINCE):
        # The runner has checked each row's pages and lengths, which every layer would do again.
        settings["session.paged_attention.skip_input_sanitizer"] = "1"
    if target.has_flash and target.fuses_from(_INTEGER_GEMM_SINCE) and _fit_integer_gemm(nodes):
        # Without it, a step of more than a few tokens first expands each matrix to 16 bits.
        settings["ep.cuda.fpa_intb_gemm"] = "1"
        # It times its kernels for these rows at load, and for more when it first meets them. Its
        # own list goes up to 2048, which the largest matrix, the head, hardly ever gets.
        settings["ep.cuda.fpa_intb_profile_m"] = ",".join(str(1 << i) for i in range(9))
    return settings


def _fit_integer_gemm(nodes: Sequence[NodeProto]) -> bool:
    """It passes over a matrix whose outputs do not suit it. But it takes one whose inputs do not,
    and then fails from 16 tokens on.
    """
    widths = [helper.get_node_attr_value(n, "K") for n in nodes if n.op_type == "MatMulNBits"]
    return bool(widths) and all(width % _INTEGER_GEMM_INPUTS == 0 for width in widths)


def window_of(attention: Attention, spec: Spec) -> int | None:
    """A window that no sequence outgrows would only rule out the faster kernels."""
    return attention.window if (attention.window or 0) < spec.max_length else None


def _can_be_paged(attention: Attention, spec: Spec, target: GpuTarget) -> bool:
    if attention.head_size > _FLASH_HEAD_SIZE:
        return False
    if target.provider == "webgpu":  # With a window it gives wrong values, and no error.
        return not window_of(attention, spec) and not attention.has_sinks
    return target.bounds or not attention.has_sinks  # One release brought both.


def _check_attention(attention: Attention, target: GpuTarget) -> None:
    if target.provider == "webgpu" and attention.score_cap is not None:
        raise DeviceError(
            "The model caps its attention scores (attn_logit_softcapping), which WebGPU's "
            "attention cannot do. Use device cpu or cuda."
        )
    if target.provider == "cuda" and attention.head_size > _FLASH_HEAD_SIZE:
        _require(target, _LARGE_HEADS_SINCE, f"Heads of size {attention.head_size}")
    if target.provider == "cuda" and attention.has_sinks and not target.has_flash:
        raise DeviceError(
            "The model has attention sinks, which on CUDA need a GPU of compute capability 8 or "
            "more. Use device cpu."
        )


def _check_scan(part: Recurrence, target: GpuTarget) -> None:
    if target.provider == "webgpu" and part.key_size > _WEBGPU_KEY_SIZE:
        raise DeviceError(
            f"The model's recurrent layers have keys of size {part.key_size}, and WebGPU takes at "
            f"most {_WEBGPU_KEY_SIZE}. Use device cpu."
        )


def _require(target: GpuTarget, since: tuple[int, int], what: str) -> None:
    if target.runtime < since:
        needed, found = (".".join(map(str, version)) for version in (since, target.runtime))
        raise DeviceError(
            f"{what} need ONNX Runtime {needed} or newer on {target.provider}, and this is "
            f"{found}. Upgrade it, or use device cpu."
        )
