"""The bytes that a weight takes as it is stored: in the model's dtype, or as its
`quantization_config` says.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace

from ..errors import InputError
from .blocks import Block, Weight
from .exclusions import Exclusions
from .fields import Fields, dtype_bytes

SEPARATE_EXPERTS = "separate_experts"  # our own flag in a quantization_config: each expert is a module
_WHOLE = 2**62  # a group that spans any row or column
_ROOTS = (
    "model.",
    "model.language_model.",
    "language_model.model.",
    "backbone.",
)  # what checkpoints put before `layers`


@dataclass(frozen=True)
class _Format:
    """A quantized format: values of `bits`, and for each group of them `group_bits` of scale
    and zero point.
    """

    bits: int
    group_bits: float
    group_columns: int = _WHOLE
    group_rows: int = 1
    column_bits: int = 0  # GPTQ's index of each column's group
    head: bool = False  # whether an untied head is quantized too, unless it is excluded
    experts: bool = True  # whether routed experts are
    others: bool = True  # whether the other projections of a layer are

    def takes(self, module: str) -> bool:
        return self.experts if module.startswith("experts.") else self.others

    def bytes(self, weight: Weight) -> int:
        groups = -(-weight.rows // self.group_rows) * -(-weight.columns // self.group_columns)
        return (
            int(weight.size * self.bits + groups * self.group_bits + weight.columns * self.column_bits) // 8
        )


def _unknown(what: str) -> InputError:
    return InputError(f"cannot count the stored size of weights with {what}")


def _group(config: Fields, default: int) -> int:
    size = config.size("group_size", default, least=-1)
    return size if size > 0 else _WHOLE


def _block(config: Fields, key: str) -> tuple[int, int]:
    """The size of a scale's block: columns, then rows."""
    if not isinstance(block := config.get(key), list | tuple) or len(block) != 2:
        raise _unknown(f"the {key} {block!r:.40}")
    return Fields({key: block[1]}).size(key), Fields({key: block[0]}).size(key)


def _fp8(config: Fields) -> _Format:
    return _Format(
        8, 32, *(_block(config, "weight_block_size") if config.get("weight_block_size") else (_WHOLE, _WHOLE))
    )


def _awq(config: Fields) -> _Format:
    bits = config.size("bits", 4)
    return _Format(bits, 16 + bits, _group(config, 128))


def _gptq(config: Fields) -> _Format:
    if config.get("modules_in_block_to_quantize"):
        raise _unknown("GPTQ's modules_in_block_to_quantize")
    bits = config.size("bits")
    return _Format(bits, 16 + bits, _group(config, 128), column_bits=32, head=config.flag("lm_head"))


def _bitsandbytes(config: Fields) -> _Format:
    """The format of bitsandbytes. It replaces `nn.Linear` alone, which fused experts are not.

    A skip list replaces the default one, the head.
    """
    scale_bits = 8 + 32 / 256 if config.flag("bnb_4bit_use_double_quant") else 32
    stored = _Format(8, 32) if config.flag("load_in_8bit") else _Format(4, scale_bits, 64)
    has_list = config.get("llm_int8_skip_modules") is not None
    return replace(stored, head=has_list, experts=config.flag(SEPARATE_EXPERTS))


def _modelopt(config: Fields) -> _Format:
    formats = {
        "FP8": _Format(8, 32, _WHOLE, _WHOLE),
        "FP8_PER_CHANNEL_PER_TOKEN": _Format(8, 32),
        "NVFP4": _Format(4, 8, 16),
        "W4A16_NVFP4": _Format(4, 8, 16),
    }
    if (algorithm := str(config.get("quant_algo")).upper()) not in formats:
        raise _unknown(f"modelopt's quant_algo {algorithm:.40}")
    return formats[algorithm]


def _compressed_tensors(config: Fields) -> _Format:
    if not isinstance(groups := config.get("config_groups"), Mapping) or len(groups) != 1:
        raise _unknown("anything but one of compressed-tensors' config_groups")
    group = Fields(next(iter(groups.values())), "the config group")
    if group.listed("targets", str) != ["Linear"] or "sparse" in str(
        Fields(config.get("sparsity_config", {})).get("format")
    ):
        raise _unknown("compressed-tensors' sparsity, or targets other than Linear")
    weights = Fields(group.get("weights"), "the config group's weights")
    bits, strategy = weights.size("num_bits"), weights.get("strategy")
    scale = (8 if bits == 4 and weights.get("type") == "float" else 16) + (
        0 if weights.flag("symmetric", True) else bits
    )
    if strategy == "block":
        return _Format(bits, scale, *_block(weights, "block_structure"), head=True)
    return _Format(bits, scale, _group(weights, -1), _WHOLE if strategy == "tensor" else 1, head=True)


_METHODS: dict[str, Callable[[Fields], _Format]] = {
    "awq": _awq,
    "bitsandbytes": _bitsandbytes,
    "compressed-tensors": _compressed_tensors,
    "fp8": _fp8,
    "gptq": _gptq,
    "modelopt": _modelopt,
    "mxfp4": lambda _: _Format(4, 8, 32, others=False),
}


class Storage:
    def __init__(self, fields: Mapping[str, object]) -> None:
        config = Fields(fields)
        self.element_bytes = dtype_bytes(config.get("dtype", "bfloat16"), "the config's dtype")
        self._is_bf16 = str(config.get("dtype", "bfloat16")).removeprefix("torch.") in ("bfloat16", "bf16")
        self._format: _Format | None = None
        if described := config.get("quantization_config"):
            quantization = Fields(described, "the quantization_config")
            if (method := str(quantization.get("quant_method")).lower()) not in _METHODS:
                raise _unknown(f"the quant_method {method:.40}: the known ones are {', '.join(_METHODS)}")
            self._format, self._excluded = _METHODS[method](quantization), Exclusions(quantization)

    @property
    def quantized(self) -> bool:
        return self._format is not None

    def bytes(self, block: Block, layer: int | None) -> tuple[int, int]:
        """The bytes of the weights that every token takes, and of one expert. The head is in no layer."""

        def total(weights: Iterable[Weight]) -> int:
            return sum(self._bytes(weight, block.module, layer) for weight in weights)

        return total(block.weights), total(block.expert)

    def saved_by_packing(self, block: Block, layer: int | None) -> int:
        """The bytes that packing saves: a quarter of each projection that is stored as BF16."""
        projections = [
            weight for weight in block.weights if weight.columns and (weight.module or layer is None)
        ]
        sizes = [
            2 * weight.size
            for weight in projections
            if self._bytes(weight, block.module, layer) == 2 * weight.size
        ]
        return sum(sizes) // 4 if self._is_bf16 else 0

    def held_bytes(self, block: Block, layer: int | None) -> int:
        common, expert = self.bytes(block, layer)
        return common + block.experts * expert

    def _bytes(self, weight: Weight, parent: str, layer: int | None) -> int:
        if self._format is not None and weight.module is not None and self._format.takes(weight.module):
            if layer is None:
                names = [weight.module, f"language_model.{weight.module}"] if self._format.head else []
            else:
                names = [f"{root}layers.{layer}.{parent}.{weight.module}" for root in _ROOTS]
            if names and not any(name in self._excluded for name in names):
                return self._format.bytes(weight)
        return weight.size * self.element_bytes
