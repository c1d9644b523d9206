"""`accelerate` and `restore`: a transformers model whose `generate` runs planned steps."""

from typing import TypeVar

from torch import nn

from ..engine import routing
from ..errors import InputError, warn
from ..integrations.transformers.generate import Generate, generate_of
from ..models.families import unwrapped
from ..models.proof.code import is_restored
from ..ops.eligibility import LOAD
from ..planner.step_planning import PlanArgument, StepPlanning
from ..tools.drafters import DraftOption, check_drafter, source_of

M = TypeVar("M")


def accelerate(
    model: M,
    plan: PlanArgument = None,
    strict: bool = False,
    *,
    draft: DraftOption = "auto",
    pack_weights: bool = False,
    pure: bool = False,
) -> M:
    """Makes `model.generate` run each decode step as one planned CUDA graph, and returns the same model.

    Without a plan, each batch size is planned when it is first met, and remembered on disk. What cannot be
    planned runs as it did before, with one warning; with `strict` it raises `UnsupportedError` instead.

    `draft` names who proposes several tokens for each step to verify. "auto" is the MTP head of the
    checkpoint that the model came from, if that is on disk and has one. "mtp" insists on it, and None
    drafts nothing. Anything else is the folder or the hub name of a DFlash drafter.

    With `pack_weights`, decode steps read a lossless copy of the weights in 12 bits each, which takes 76%
    more memory.

    With `pure`, graphs hold your own hooks and modules too. You vouch that they only compute, from their
    inputs, their module's attributes and tensors that keep their address, and that such a module treats each
    token by itself.
    """
    inner = unwrapped(model)
    if not isinstance(inner, nn.Module) or not callable(getattr(type(inner), "generate", None)):
        raise InputError(
            f"{type(model).__name__} is not a model that generates; for its linear layers, see route"
        )
    _warn_if_unscaled(inner)
    drafts, previous = source_of(draft, inner), generate_of(inner)
    replaced = previous.replaced if previous else vars(inner).get("generate")
    if replaced is not None and not previous and is_restored(inner, "generate"):
        replaced = None
    if previous and pack_weights:
        previous.runners.drop()  # it may hold a copy
    generate = Generate(
        inner, StepPlanning(plan, strict=strict), strict, replaced, bool(pack_weights), bool(pure), drafts
    )
    before = dict(vars(inner))
    generate.install()  # first, since it would count as a change to the model that has been bound
    try:
        generate.check()
        check_drafter(draft, generate.runners.own)
    except BaseException:
        generate.uninstall()
        vars(inner).update(before)
        raise
    return model


def _warn_if_unscaled(model: nn.Module) -> None:
    """transformers passes over a quantization that it does not know, and takes the codes for weights."""
    described = getattr(getattr(model, "config", None), "quantization_config", None)
    if isinstance(described, dict) and described.get("quant_algo") and not hasattr(model, "hf_quantizer"):
        warn(f"transformers loads ModelOpt's weights without their scales, so its answers are wrong; {LOAD}")


def restore(model: M) -> M:
    """Undoes `accelerate`, and `route` on every module inside, and frees what they held.

    Returns the same model.
    """
    if not isinstance(inner := unwrapped(model), nn.Module):
        raise InputError(f"model must be a torch module, not {type(model).__name__}")
    if (generate := generate_of(inner)) is not None:
        generate.uninstall()
    for module in (model if isinstance(model, nn.Module) else inner).modules():
        routing.uninstall(module)
    return model
