"""The names that a checkpoint may give to a module. A config does not say which of them its files use."""

from dataclasses import dataclass

# What checkpoints put before `layers`.
_ROOTS = ("model.", "model.language_model.", "language_model.model.", "backbone.")
_MIXTRAL = {"gate_proj": "w1", "down_proj": "w2", "up_proj": "w3"}


@dataclass(frozen=True)
class Module:
    """A module that a checkpoint may quantize. A rule takes it if it takes any of its `names`."""

    names: tuple[str, ...]
    is_expert: bool = False  # a projection of a routed expert
    is_head: bool = False

    @property
    def last_part(self) -> str:
        return self.names[0].rpartition(".")[2]


HEAD = Module(("lm_head", "language_model.lm_head"), is_head=True)
EMBEDDING = Module((*(f"{root}embed_tokens" for root in _ROOTS), "backbone.embeddings"))


def in_layer(layer: int, block: str, projection: str, expert: int | None = None) -> Module:
    """Without a `block`, the projection or the experts lie in the layer itself."""
    parent = f"layers.{layer}.{block}".removesuffix(".")
    if expert is None:
        return Module(tuple(f"{root}{parent}.{projection}" for root in _ROOTS))
    spellings = (projection, _MIXTRAL[projection]) if block == "block_sparse_moe" else (projection,)
    parent += f".experts.{expert}"
    return Module(tuple(f"{root}{parent}.{each}" for each in spellings for root in _ROOTS), is_expert=True)
