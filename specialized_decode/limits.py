"""The largest size of each kind that a user may give. docs/limits.md lists them."""

from dataclasses import dataclass

from .errors import InputError

_MIB = 2**20
_LARGEST_SHOWN = 10**18


@dataclass(frozen=True)
class Limit:
    """At most `most` of `unit`."""

    most: int
    unit: str

    def __str__(self) -> str:
        return f"{self.most // _MIB:,} MiB" if self.unit == "bytes" else f"{self.most:,} {self.unit}"

    def error(self, what: str, amount: int | None = None) -> InputError:
        """The error for `what`, with its amount where that is known."""
        shown = f" ({amount:,})" if amount is not None and amount < _LARGEST_SHOWN else ""
        return InputError(f"{what} is too large{shown}: the limit is {self}")

    def check(self, amount: int, what: str) -> None:
        if amount > self.most:
            raise self.error(what, amount)


# A model's config
CONFIG_FILE = Limit(16 * _MIB, "bytes")
CONFIG_VALUES = Limit(2**20, "values")
CONFIG_DEPTH = Limit(32, "levels")
LAYERS = Limit(2**11, "layers")
EXPERTS = Limit(2**16, "experts")
HEADS = Limit(2**16, "heads")
FEATURES = Limit(2**20, "features")
VOCABULARY = Limit(2**24, "tokens")
LABELS = Limit(2**20, "labels")
OTHER_COUNT = Limit(2**24, "of a kind")
SKIP_PATTERNS = Limit(2**12, "patterns")
SKIP_TEXT = Limit(2**21, "characters")
SKIP_MATCHING = Limit(10, "seconds")

# Other files
CHECKPOINT_FILE = Limit(256 * _MIB, "bytes")
PLAN_FILE = Limit(64 * _MIB, "bytes")
REQUEST_FILE = Limit(1024 * _MIB, "bytes")
REQUEST_JSON = Limit(128 * _MIB, "bytes")
REQUESTS = Limit(2**23, "requests")

# Prompts, queries and items
SEQUENCE_TEXT = Limit(8 * _MIB, "bytes")
SEQUENCE_TOKENS = Limit(2**21, "tokens")
ITEM_TEXT = Limit(2 * _MIB, "bytes")
ITEM_TOKENS = Limit(2**17, "tokens")
ITEMS = Limit(2**20, "items")
REQUEST_TEXT = Limit(1024 * _MIB, "bytes")
TOTAL_ITEMS = Limit(2**23, "items")
TOTAL_TOKENS = Limit(2**27, "tokens")
SCORES = Limit(2**28, "scores")

# The server
BODY = Limit(8 * _MIB, "bytes")
BODY_DEPTH = Limit(64, "levels")
BODY_PARTS = Limit(2**17, "lists and keys")
BODY_TIME = Limit(30, "seconds")
MESSAGES = Limit(2**13, "messages")
TOOLS = Limit(2**9, "tools")
CHOICES = Limit(64, "choices")
STOPS = Limit(16, "strings")
STOP_TEXT = Limit(256, "characters")
SERVED_SCORES = Limit(2**20, "scores")
SERVED_TEXT = Limit(2**25, "characters")
SERVED_ITEMS = Limit(2**12, "items")

# Steps
SEQUENCES = Limit(2**16, "sequences")
TOP_LOGPROBS = Limit(20, "tokens")
BIAS_VALUES = Limit(2**10 - 1, "different values")
PLANNED_TOKENS = Limit(64, "tokens")
RANKS = Limit(2**16, "ranks")
COUNTED = Limit(2**31 - 1, "of a kind")
FIGURE = Limit(10**15, "of its unit")
