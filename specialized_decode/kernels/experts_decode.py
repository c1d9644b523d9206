"""Launches csrc/moe/router.cu, experts_up.cu and experts_down.cu."""

import ctypes

import torch
from torch import Tensor

from .. import jit
from .._arithmetic import ceil_div
from ..errors import UnsupportedError
from ..operands import ExpertWeights
from ..spec import ExpertsSpec
from ..tactics import footprints
from ._launching import address, describe, fields
from ._matrices import UNFUSED, Pointers, pointers, stored_as, struct_of

_GROUP = 8  # tokens that one read of an expert serves: the columns of an MMA
_UP_ROWS = 16
_UP_STAGES, _DOWN_STAGES = 8, 4  # what the down projection loads early, it takes from the stream before it


class _RouterParams(ctypes.Structure):
    _fields_ = (
        *fields(ctypes.c_void_p, "hidden norm router shared_gate normed logits"),
        *fields(ctypes.c_float, "eps"),
    )


class _Params(ctypes.Structure):
    _fields_ = (
        *fields(Pointers, "gate_up down shared_gate shared_up shared_down"),
        *fields(ctypes.c_void_p, "logits slots normed residual activated out"),
    )


def check_sizes(spec: ExpertsSpec, hidden: int) -> None:
    if spec.count > 1024 or not 0 < spec.top_k <= min(16, spec.count):
        raise UnsupportedError(
            f"the expert kernels take up to 16 of up to 1024 experts, not {spec.top_k} of {spec.count}"
        )
    if not spec.inner or any(width % 8 for width in (hidden, spec.inner, spec.shared_inner)) or hidden > 8192:
        raise UnsupportedError(
            "the expert kernels take widths in multiples of 8, and a hidden size up to 8192"
        )


def _router(weights: ExpertWeights, batch: int) -> jit.Kernel:
    spec, warps = weights.spec, 8 if weights.router.shape[1] <= 4096 else 16
    return describe(
        "router",
        _RouterParams,
        threads=32 * warps,
        shared_bytes=warps * 9 * 8 * 4,
        dtype=weights.router.dtype,
        kBatch=batch,
        kHidden=weights.router.shape[1],
        kExperts=spec.count,
        kLogits=spec.count + bool(weights.shared),
        kNormOffset=weights.norm.offset,
    )


def _warps(panels: int, *choices: int) -> int:
    """The first of those that leave the fewest idle in a tile's last step."""
    return min(choices, key=lambda warps: -panels % warps)


def _projection(weights: ExpertWeights, batch: int, rows: int, gpu: jit.Gpu, *, up: bool) -> jit.Kernel:
    spec, hidden, tokens = weights.spec, weights.router.shape[1], min(batch, _GROUP)
    routed = weights.gate_up if up else weights.down
    shared = (weights.shared.gate if up else weights.shared.down) if weights.shared else routed
    formats = [(stored_as(matrix), matrix.shape[-1]) for matrix in (routed, shared)]
    panels = ceil_div(routed.shape[-1], stored_as(routed).panel_k)
    is_plain = stored_as(routed).bits == 16
    warps = _warps(panels, *((16, 8, 6, 4) if up and rows == _UP_ROWS and is_plain else (8, 6, 4)))
    panel = max(own.panel_bytes(rows, k) + tokens * 2 * own.panel_k for own, k in formats)
    plane = 4 * (tokens * (rows + 4) if up else batch * (rows + 1))
    # With many tokens a stage is long, and a deep ring counts for more than sharing the SM with the next one.
    room = footprints.room(gpu, large=up) if batch <= 16 else gpu.shared_per_block
    teams = 1 if up or is_plain or warps > 4 else 3  # each takes an expert of its own
    while True:
        choices = (20 + 2 * teams * (teams > 1)) * batch * (spec.top_k + 1) + 64
        if teams * warps == 1 or choices + teams * warps * (plane + 2 * panel) <= room:
            break
        teams, warps = (teams - 1, warps) if teams > 1 else (1, warps // 2)
    warps *= teams
    stages = max(1, min(_UP_STAGES if up else _DOWN_STAGES, ((room - choices) // warps - plane) // panel))
    return describe(
        "experts_up" if up else "experts_down",
        _Params,
        threads=32 * warps,
        shared_bytes=choices + warps * (plane + stages * panel),
        dtype=weights.router.dtype,
        Routed=struct_of(*formats[0]),
        Shared=struct_of(*formats[1]),
        kBatch=batch,
        kTokens=tokens,
        kRows=rows,
        kStages=stages,
        kTeams=teams,
        kGated=up,
        kHidden=hidden,
        kInner=spec.inner,
        kSharedInner=spec.shared_inner,
        kExperts=spec.count,
        kUpFirst=weights.up_first * up,
        kTop=spec.top_k,
        kNormalizes=weights.normalizes,
        **UNFUSED,
    )


def experts_decode(hidden: Tensor, weights: ExpertWeights, slots: Tensor) -> Tensor:
    """`hidden` + the experts' output for its normed rows. A row with a negative slot reads no routed expert.

    For our own chain only: `slots` is read while the previous kernel may still run.
    """
    spec, shared, device, (batch, width) = weights.spec, weights.shared, hidden.device, hidden.shape
    gpu, normed, out = jit.gpu_of(device), torch.empty_like(hidden), torch.empty_like(hidden)
    logits = hidden.new_empty(batch, spec.count + bool(shared), dtype=torch.float32)
    activated = hidden.new_empty(batch * (spec.top_k + bool(shared)), max(spec.inner, spec.shared_inner))

    tensors = (hidden, weights.norm.weight, weights.router, shared.router if shared else None, normed, logits)
    grid = (ceil_div(logits.shape[1], 8), ceil_div(batch, 8))
    jit.launch(_router(weights, batch), _RouterParams(*map(address, tensors), weights.norm.eps), grid, device)

    matrices = (weights.gate_up, weights.down, *(shared[:3] if shared else [None] * 3))
    params = _Params(*map(pointers, matrices), *map(address, (logits, slots, normed, hidden, activated, out)))
    is_quantized = any(matrix is not None and stored_as(matrix).bits < 16 for matrix in matrices)
    unit = 8 if is_quantized else 4
    rows = min(64, unit * ceil_div(width, unit * gpu.sms))
    up, down = (
        _projection(weights, batch, _UP_ROWS * (1 + is_quantized), gpu, up=True),
        _projection(weights, batch, rows, gpu, up=False),
    )
    jit.launch(up, params, (gpu.sms,), device, footprint=footprints.least(gpu, large=True))
    jit.launch(
        down,
        params,
        (max(gpu.sms, ceil_div(width, rows)),),
        device,
        footprint=footprints.least(gpu, large=False),
    )
    return out
