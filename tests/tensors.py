"""Making and comparing tensors."""

import dataclasses

import torch

NAN = float("nan")


def random(*shape, device="cpu", dtype=torch.bfloat16, scale=1.0):
    return (torch.randn(*shape, device=device) * scale).to(dtype)


def error(actual, expected):
    """Relative L2 error. NaN fails every comparison."""
    expected = expected.double()
    return ((actual.double().to(expected.device) - expected).norm() / expected.norm().clamp_min(1e-30)).item()


def same_bits(a, b):
    return a.shape == b.shape and torch.equal(
        a.contiguous().view(torch.uint8), b.contiguous().view(torch.uint8)
    )


def in_fp64(value):
    """A copy of a tensor, or of a group of them, with all but the rotary frequencies in FP64."""
    return mapped(lambda tensor: tensor.double() if tensor.is_floating_point() else tensor.clone(), value)


def on_cpu(value):
    return mapped(torch.Tensor.cpu, value)


def mapped(change, value):
    if isinstance(value, torch.Tensor):
        return change(value)
    if dataclasses.is_dataclass(value):
        names = [field.name for field in dataclasses.fields(value) if field.name != "frequencies"]
        return dataclasses.replace(value, **{name: mapped(change, getattr(value, name)) for name in names})
    if isinstance(value, tuple):
        items = [mapped(change, item) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else tuple(items)
    return value
