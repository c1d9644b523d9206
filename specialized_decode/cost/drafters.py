"""Reads a config into a drafter's blocks: a model's MTP head, or a DFlash drafter."""

from collections.abc import Mapping
from dataclasses import dataclass

from ..errors import InputError
from .blocks import Weight
from .families import Model, read_model
from .fields import Fields
from .storage import Storage

_WITH_MTP = ("qwen3_5_text", "qwen3_5_moe_text", "qwen3_next")


@dataclass(frozen=True)
class Drafter:
    """Its weights outside the layers are in the model's dtype."""

    name: str
    stack: Model  # whose head is not its own
    storage: Storage
    drafting: tuple[Weight, ...]  # what a pass through the layers takes beside them
    observing: tuple[Weight, ...]  # what makes the input of its keys and values from the model's states
    by_block: bool  # one pass gives all drafts

    @property
    def parameters(self) -> int:
        beside = (*self.drafting, *self.observing) if self.by_block else self.drafting
        layers = sum(block.parameters for layer in self.stack.layers for block in layer)
        return layers + sum(weight.size for weight in beside)


def check_has_mtp(model_type: str) -> None:
    if model_type not in _WITH_MTP:
        raise InputError(f"{model_type:.60} has no MTP head that we run; Qwen3.5 and Qwen3-Next do")


def mtp_head(fields: Mapping[str, object], format: str | None) -> Drafter:
    """As in Qwen's releases, it is quantized only beside FP8 weights."""
    config = Fields(fields)
    check_has_mtp(config.get("model_type"))
    one_layer = {"num_hidden_layers": 1, "layer_types": ["full_attention"], "mlp_only_layers": []}
    own = {**fields, **one_layer, "decoder_sparse_step": 1, "quantization_config": None}
    method = format or Fields(config.get("quantization_config") or {}).get("quant_method")
    stack, hidden = read_model(own), config.size("hidden_size")
    storage = Storage(own, stack, "fp8" if method == "fp8" else None)
    joining = Weight(2 * hidden), Weight(hidden, 2 * hidden)
    return Drafter("MTP head", stack, storage, (*joining, Weight(hidden)), joining, by_block=False)


def dflash(own: Mapping[str, object], fields: Mapping[str, object]) -> Drafter:
    """`own` is the drafter's Qwen3 config, and `fields` the model's. It is loaded in the model's dtype."""
    own = {**own, "dtype": fields.get("dtype")}
    config = Fields({**own, **Fields(own).named("dflash_config")}, "the drafter's config")
    _check_fits(config, Fields(fields))
    stack, hidden = read_model(own), config.size("hidden_size")
    taps = len(config.listed("target_layer_ids", int)) or len(stack.layers)
    second = _convs_and_selector(config, len(stack.layers)) if config.get("selector_rank") else ()
    name, observing = f"DFlash{'2' * bool(second)} drafter", (Weight(hidden, taps * hidden), Weight(hidden))
    return Drafter(name, stack, Storage(own, stack), (Weight(hidden), *second), observing, by_block=True)


def _check_fits(config: Fields, model: Fields) -> None:
    for own, key in (("hidden_size",) * 2, ("vocab_size",) * 2, ("num_target_layers", "num_hidden_layers")):
        if (found := config.size(own, size := model.size(key))) != size:
            raise InputError(
                f"the drafter is for another model: its {own} is {found}, and the model's {size}"
            )


def _convs_and_selector(config: Fields, layers: int) -> tuple[Weight, ...]:
    """Two convs for each layer. The selector's codebooks are only looked up, as an embedding is."""
    hidden, taps = config.size("hidden_size"), 2 * config.size("conv_kernel_size")
    conv = Weight(taps * hidden // config.size("conv_group_size"), hidden), Weight(hidden, taps)
    return *(conv * 2 * layers), Weight(config.size("selector_rank"), hidden)
