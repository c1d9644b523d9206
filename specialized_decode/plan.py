"""A plan: the tactic for each projection and token count, with the measurements behind it.

See docs/plans.md.
"""

import json
import math
import os
import typing
from collections.abc import Iterable
from dataclasses import asdict, dataclass, fields, is_dataclass
from pathlib import Path
from types import UnionType
from typing import Any

from . import limits
from ._files import read_at_most, write_atomically
from .errors import InputError, PlanError
from .formats import FORMATS, Quantized
from .tactics import TACTICS, Shape, Tactic

_FORMAT = "specialized-decode-plan"
# The second adds packed shapes and their tactic, and the third quantized shapes and the times of rounds. A
# plan takes the least.
_VERSIONS = (1, 2, 3)
_ADDED_FIELDS = {
    "packed_rows": None,
    "quantized": None,
    "plain_parts": None,
}  # of a shape; left out at these values
_KINDS: dict[type, dict[str, type]] = {
    Tactic: {**TACTICS},
    Quantized: {kind.name: kind for kind in FORMATS if issubclass(kind, Quantized)},
}
_NAMES = {kind: name for kinds in _KINDS.values() for name, kind in kinds.items()}


@dataclass(frozen=True)
class Environment:
    """All that a measurement depends on, beside the shape."""

    gpu: str
    sms: int
    driver: str
    nvrtc: str
    torch: str
    triton: str
    kernels: str  # `name=digest` for each projection kernel and weight format, with spaces between

    def digest_of(self, name: str) -> str | None:
        pairs = (entry.partition("=") for entry in self.kernels.split())
        return next((digest for key, _, digest in pairs if key == name), None)


@dataclass(frozen=True)
class Trial:
    """One candidate's median time and the spread of its replays, or why it was not timed."""

    tactic: Tactic
    us: float | None = None
    spread_us: float | None = None
    error: float | None = None
    rejected: str | None = None


@dataclass(frozen=True)
class Choice:
    shape: Shape
    tokens: int
    tactic: Tactic
    trials: tuple[Trial, ...]


@dataclass(frozen=True)
class Confirmation:
    """The whole step at one token count, with the choices and with stock GEMMs throughout."""

    tokens: int
    planned_us: float
    stock_us: float


@dataclass(frozen=True)
class RoundTime:
    """A whole round of so many drafts, and the plain step of the same batch."""

    subject: str  # a digest of the model's and the drafter's shapes, and of how the round is run
    sequences: int
    drafts: int
    us: float
    plain_us: float


class Plan:
    """Made by `make_plan` or read by `Plan.load`."""

    def __init__(
        self,
        environment: Environment,
        choices: Iterable[Choice],
        steps: Iterable[Confirmation] = (),
        rounds: Iterable[RoundTime] = (),
    ) -> None:
        self._environment = environment
        self._choices = {(choice.shape, choice.tokens): choice for choice in choices}
        self._steps = {step.tokens: step for step in steps}
        self._rounds = tuple(rounds)

    @property
    def tokens(self) -> tuple[int, ...]:
        """The planned token counts, ascending."""
        return tuple(sorted({tokens for _, tokens in self._choices}))

    @property
    def confirmed(self) -> bool:
        """Whether the choices were checked on a whole step at every count."""
        return bool(self._steps) and all(tokens in self._steps for tokens in self.tokens)

    def to_dict(self) -> dict[str, Any]:
        """What `save` writes."""
        body = _Body(
            self._environment, tuple(self._choices.values()), tuple(self._steps.values()), self._rounds
        )
        shapes = [shape for shape, _ in self._choices]
        version = max((3 if each.quantized else 2 if each.packed_rows else 1 for each in shapes), default=1)
        return {"format": _FORMAT, "version": 3 if self._rounds else version, **_encode(body)}

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the plan as JSON. A write that fails leaves the file as it was."""
        try:
            write_atomically(Path(path), self._to_bytes())
        except OSError as error:
            raise PlanError(f"cannot write the plan {path}: {error.strerror}") from None

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Plan":
        """Reads a saved plan, wherever it was measured."""
        try:
            with open(path, "rb") as file:
                content = read_at_most(file, limits.PLAN_FILE.most)
            if content is None:
                raise limits.PLAN_FILE.error("it")
            return cls._from_bytes(content)
        except OSError as error:
            raise PlanError(f"cannot read the plan {path}: {error.strerror}") from None
        except (InputError, PlanError) as error:
            raise PlanError(f"cannot read the plan {path}: {error}") from None

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Plan) and vars(self) == vars(other)

    def __repr__(self) -> str:
        state = "confirmed" if self.confirmed else "unconfirmed"
        return (
            f"<Plan for {self._environment.gpu}: {len(self._choices)} choices at {self.tokens} "
            f"tokens, {state}>"
        )

    def _with(self, others: Iterable["Plan"]) -> "Plan":
        """With the choices and the rounds of other plans that it lacks."""
        choices, rounds = dict(self._choices), [*self._rounds]
        for other in others:
            choices, rounds = other._choices | choices, [*rounds, *other._rounds]
        return Plan(self._environment, choices.values(), self._steps.values(), rounds)

    def _differences(self, now: Environment) -> list[str]:
        """What has changed since it was measured. Of the source, only what its tactics use counts."""
        then = self._environment
        found = [
            f"{key} was {was}, is {getattr(now, key)}"
            for key, was in asdict(then).items()
            if key != "kernels" and was != getattr(now, key)
        ]
        used = {name for choice in self._choices.values() for name in choice.tactic.sources(choice.shape)}
        if changed := sorted(name for name in used if then.digest_of(name) != now.digest_of(name)):
            found.append(f"the kernels' source has changed: {', '.join(changed)}")
        return found

    def _to_bytes(self) -> bytes:
        return json.dumps(self.to_dict(), indent=1).encode() + b"\n"

    @classmethod
    def _from_bytes(cls, content: bytes) -> "Plan":
        try:
            data = json.loads(content)
        except (ValueError, RecursionError) as error:
            raise PlanError(f"it is not whole JSON ({error})" if content.strip() else "it is empty") from None
        if not isinstance(data, dict) or data.pop("format", None) != _FORMAT:
            raise PlanError(f'it lacks "format": "{_FORMAT}"')
        body = _decode(_Body, _migrate(data), "plan")
        if (
            tokens := max((choice.tokens for choice in body.choices), default=0)
        ) > limits.PLANNED_TOKENS.most:
            raise PlanError(str(limits.PLANNED_TOKENS.error("a choice's token count", tokens)))
        return cls(body.environment, body.choices, body.steps, body.rounds)


@dataclass(frozen=True)
class _Body:
    environment: Environment
    choices: tuple[Choice, ...]
    steps: tuple[Confirmation, ...]
    rounds: tuple[RoundTime, ...]


def _migrate(data: dict[str, Any]) -> dict[str, Any]:
    """Brings a stored plan of any version to the fields of today's classes. Damage is left for `_decode`."""
    if (version := data.pop("version", None)) not in _VERSIONS:
        raise PlanError(
            f"its format version is {version!r:.40}, and this release reads versions up to {_VERSIONS[-1]}"
        )
    choices = data.get("choices")
    for choice in choices if isinstance(choices, list) else ():
        if isinstance(choice, dict) and isinstance(shape := choice.get("shape"), dict):
            choice["shape"] = _ADDED_FIELDS | shape
    return {"rounds": []} | data


def _encode(value: Any) -> Any:
    if isinstance(value, tuple):
        return [_encode(item) for item in value]
    if not is_dataclass(value):
        return value
    name = {"name": _NAMES[type(value)]} if type(value) in _NAMES else {}
    encoded = name | {field.name: _encode(getattr(value, field.name)) for field in fields(value)}
    return {key: item for key, item in encoded.items() if item or key not in (*_ADDED_FIELDS, "rounds")}


def _decode(kind: Any, value: Any, where: str) -> Any:
    """Builds `kind` from JSON, trusting nothing: a tactic's fields end up in kernel source."""
    if isinstance(kind, UnionType):
        return None if value is None else _decode(typing.get_args(kind)[0], value, where)
    if typing.get_origin(kind) is tuple:
        if not isinstance(value, list):
            raise PlanError(f"{where} must be a list")
        return tuple(_decode(typing.get_args(kind)[0], item, f"{where}[{i}]") for i, item in enumerate(value))
    if kind in _SCALARS:
        description, accepts = _SCALARS[kind]
        if not accepts(value):
            raise PlanError(f"{where} must be {description}, not {value!r:.40}")
        return value
    if not isinstance(value, dict):
        raise PlanError(f"{where} must be an object")
    if kinds := _KINDS.get(kind):
        if not isinstance(name := value.pop("name", None), str) or name not in kinds:
            raise PlanError(
                f"{where} names the unknown {'tactic' if kind is Tactic else 'format'} {name!r:.40}"
            )
        kind = kinds[name]
    types = {field.name: field.type for field in fields(kind)}
    if odd := sorted(types.keys() ^ value.keys()):
        raise PlanError(
            f"{where} {'lacks the' if odd[0] in types else 'has the unknown'} field {odd[0]!r:.40}"
        )
    return kind(**{key: _decode(types[key], item, f"{where}.{key}") for key, item in value.items()})


_SCALARS: dict[type, tuple[str, typing.Callable[[Any], bool]]] = {
    int: ("a positive integer", lambda value: type(value) is int and 0 < value < 2**31),
    float: ("a number from 0 up", lambda value: type(value) in (int, float) and 0 <= value < math.inf),
    bool: ("true or false", lambda value: type(value) is bool),
    str: ("a string", lambda value: type(value) is str),
}
