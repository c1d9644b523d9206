"""The fused GDN kernel for a host's own tensors, which are checked first."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..errors import InputError
from ..kernels import gdn_decode as fused
from ..operands import GdnState, GdnWeights, Norm
from ..reference import gdn_decode as plain
from .eligibility import check_device, name_of

_MAX_CONV_WIDTH = 8


@torch.no_grad()
def gdn_decode(
    qkv: Tensor,
    a: Tensor,
    b: Tensor,
    *,
    a_log: Tensor,
    dt_bias: Tensor,
    state: Tensor,
    layout: str,
    slots: Tensor,
    write_slots: Tensor | None = None,
    conv_state: Tensor | None = None,
    conv_weight: Tensor | None = None,
    conv_bias: Tensor | None = None,
    z: Tensor | None = None,
    norm_weight: Tensor | None = None,
    eps: float = 1e-6,
    scale: float | None = None,
    first_slot: int = 0,
    out: Tensor | None = None,
) -> Tensor:
    """One token of Gated DeltaNet for each row, in one launch.

    Gives [rows, value heads, V]; the states change in place.

    qkv: [rows, 2 * key heads * K + value heads * V]. a, b: [rows, value heads]. a_log, dt_bias: [value
    heads]. state: [slots, value heads, V, K] if `layout` is "vk", or [slots, value heads, K, V] if it is
    "kv". slots: [rows], read and, without `write_slots`, written. A row that reads outside the pool gives
    zeros and writes nothing; a write slot outside the pool means no write. No row may write a slot that
    another row uses. conv_state, conv_weight, conv_bias: [slots, channels, W or W - 1], [channels, W] and
    [channels]. Without them, qkv has been through the conv and its SiLU already. z, norm_weight: [rows, value
    heads * V] and [V], for the gated RMSNorm. scale: of q, by default K ** -0.5. first_slot: where the pool
    starts. Lower slots are outside it. out: [rows, value heads, V], to be written and given back. Each row is
    contiguous.

    On a CPU this runs the reference.
    """
    if layout not in ("vk", "kv"):
        raise InputError(f'layout must be "vk" or "kv", not {layout!r}')
    if (conv_state is None) != (conv_weight is None) or (conv_weight is None and conv_bias is not None):
        raise InputError("the conv needs both conv_state and conv_weight")
    if (z is None) != (norm_weight is None):
        raise InputError("the gated norm needs both z and norm_weight")
    if type(first_slot) is not int or not 0 <= first_slot < 2**31:
        raise InputError(f"first_slot must be an integer from 0 up, not {first_slot!r}")
    if not isinstance(qkv, Tensor):
        raise InputError(f"qkv must be a tensor, not {type(qkv).__name__}")
    stored = (
        (torch.bfloat16, torch.float32) if qkv.is_cuda else (torch.bfloat16, torch.float32, torch.float64)
    )

    def check(
        name: str, tensor: Tensor, shape: Sequence[int | None], dtypes: Sequence[torch.dtype] = stored
    ) -> Tensor:
        if not isinstance(tensor, Tensor):
            raise InputError(f"{name} must be a tensor, not {type(tensor).__name__}")
        if tensor.dim() != len(shape) or any(
            size not in (None, got) for size, got in zip(shape, tensor.shape, strict=True)
        ):
            wanted = ", ".join("any" if size is None else str(size) for size in shape)
            raise InputError(f"{name} must have the shape [{wanted}], not {list(tensor.shape)}")
        if tensor.dtype not in dtypes:
            raise InputError(
                f"{name} must be {' or '.join(map(name_of, dtypes))}, not {name_of(tensor.dtype)}"
            )
        if tensor.device != qkv.device:
            raise InputError(f"{name} is on {tensor.device}, but qkv is on {qkv.device}")
        return tensor

    def check_rows(name: str, tensor: Tensor, width: int) -> Tensor:
        return (
            tensor
            if check(name, tensor, (len(qkv), width), [qkv.dtype]).stride(1) == 1
            else tensor.contiguous()
        )

    def check_weight(
        name: str, tensor: Tensor, *shape: int | None, dtypes: Sequence[torch.dtype] = stored
    ) -> Tensor:
        # A copy made here would be written by the previous node of a graph, and the kernel loads weights
        # early.
        if not check(name, tensor, shape, dtypes).is_contiguous():
            raise InputError(f"{name} must be contiguous")
        return tensor

    rows, channels = check("qkv", qkv, (None, None), stored[:1] if qkv.is_cuda else stored).shape
    recurrent = (
        check("state", state, (None,) * 4) if layout == "vk" else check("state", state, (None,) * 4).mT
    )
    _, heads, value_dim, key_dim = recurrent.shape
    key_heads, rest = divmod(channels - heads * value_dim, max(1, 2 * key_dim))
    if rest or key_heads < 1 or heads % key_heads or 0 in recurrent.shape[1:]:
        raise InputError(
            f"qkv's {channels} columns do not fit a state of {heads} value heads with K = {key_dim} "
            f"and V = {value_dim}"
        )
    if 1 not in recurrent.stride()[2:]:
        raise InputError("one of the last two axes of state must be contiguous")
    qkv, a, b = check_rows("qkv", qkv, channels), check_rows("a", a, heads), check_rows("b", b, heads)
    slots = check("slots", slots, (rows,), (torch.int32, torch.int64)).contiguous()
    write_slots = (
        slots
        if write_slots is None
        else check("write_slots", write_slots, (rows,), [slots.dtype]).contiguous()
    )
    if conv_weight is not None and conv_state is not None:
        if isinstance(conv_weight, Tensor) and conv_weight.dim() == 3:
            conv_weight = conv_weight.squeeze(1)  # as nn.Conv1d holds it
        width = check_weight("conv_weight", conv_weight, channels, None).shape[1]
        if not 1 <= width <= _MAX_CONV_WIDTH:
            raise InputError(f"the conv's width must be from 1 to {_MAX_CONV_WIDTH}, not {width}")
        if check("conv_state", conv_state, (None, channels, None)).shape[2] not in (width - 1, width):
            raise InputError(
                f"conv_state must hold the last {width - 1} or {width} inputs, not {conv_state.shape[2]}"
            )
        if conv_bias is not None:
            check_weight("conv_bias", conv_bias, channels, dtypes=[conv_weight.dtype])
    if z is not None:
        z = check_rows("z", z.flatten(1) if isinstance(z, Tensor) and z.dim() == 3 else z, heads * value_dim)
    weights = GdnWeights(
        a_log=check_weight("a_log", a_log, heads),
        dt_bias=check_weight("dt_bias", dt_bias, heads),
        scale=key_dim**-0.5 if scale is None else scale,
        conv_weight=conv_weight,
        conv_bias=conv_bias,
        norm=None if norm_weight is None else Norm(check_weight("norm_weight", norm_weight, value_dim), eps),
    )
    if qkv.is_cuda:
        check_device(qkv.device)
        fused.check_head_dims(key_dim, value_dim)

    out = (
        qkv.new_empty(rows, heads, value_dim)
        if out is None
        else check("out", out, (rows, heads, value_dim), [qkv.dtype])
    )
    if rows and (not out[0].is_contiguous() or (rows > 1 and out.stride(0) < heads * value_dim)):
        raise InputError("each row of out must be contiguous, and have memory of its own")
    if rows:
        (fused if qkv.is_cuda else plain).gdn_decode(
            qkv,
            a,
            b,
            z,
            weights,
            GdnState(recurrent, conv_state),
            slots,
            write_slots,
            out.flatten(1),
            first_slot=first_slot,
        )
    return out
