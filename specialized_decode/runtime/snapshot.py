"""Notices a change in the Python state that some code can reach. A graph freezes that state, and skips what writes to it."""

import functools
import itertools
import operator
import types
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

_DEPTH = 10  # references from the nearest module
_LARGE = 1024  # of a container with more members, such as a vocabulary, only the length is kept
_PLAIN = (bool, int, float, str, bytes, type(None), torch.dtype, torch.device)
_PACKAGE = __name__.partition(".")[0]


class Snapshot:
    """Follows attributes, containers, closures and the globals that a function names. A tensor counts by its address."""

    def __init__(self, roots: Iterable[object]) -> None:
        self._empty: list[Any] = []
        self._sized: list[Any] = []
        self._collections: list[Iterable[Any]] = []
        self._cells: list[types.CellType] = []
        self._globals: list[tuple[dict[str, Any], str]] = []
        self._tensors: list[Tensor] = []
        self._on_host: list[Tensor] = []
        seen, waiting = dict[int, object](), deque((root, 0) for root in roots)
        while waiting:
            value, depth = waiting.popleft()
            depth = 0 if isinstance(value, nn.Module) else depth
            if depth <= _DEPTH and id(value) not in seen and not isinstance(value, (*_PLAIN, type, types.ModuleType)):
                seen[id(value)] = value
                waiting.extend((inner, depth + 1) for inner in self._note(value))
        self._members, self._numbers = self._look()  # held, so that no new object can take an old one's id

    def changed(self) -> bool:
        if any(self._empty):
            return True
        members, numbers = self._look()
        others = itertools.compress(zip(members, self._members, strict=False), map(operator.is_not, members, self._members))
        return numbers != self._numbers or any(type(a) not in _PLAIN or type(a) is not type(b) or a != b for a, b in others)

    def _note(self, value: Any) -> Iterator[object]:
        """Gives what `value` refers to."""
        if isinstance(value, dict | list | set | deque):
            (self._sized if value else self._empty).append(value)
            if 0 < len(value) <= _LARGE:
                self._collections.append(members := value.values() if isinstance(value, dict) else value)
                yield from members
        elif isinstance(value, tuple):
            yield from value[:_LARGE]
        elif isinstance(value, types.MethodType):
            yield from (value.__self__, value.__func__)
        elif isinstance(value, functools.partial):
            yield from (value.func, value.args, value.keywords)
        elif isinstance(value, types.FunctionType):
            yield from self._note_function(value)
        elif isinstance(value, types.BuiltinMethodType):
            yield value.__self__
        elif not type(value).__module__.startswith((_PACKAGE, "logging")):
            if isinstance(value, Tensor) and type(value).__torch_dispatch__ is Tensor.__torch_dispatch__:
                self._tensors += [value] * torch._C._has_storage(value)
                self._on_host += [value] * (value.is_cpu and not value.is_inference())
            yield getattr(value, "__dict__", None)
            if callable(value):
                yield type(value).forward if isinstance(value, nn.Module) else type(value).__call__

    def _note_function(self, function: types.FunctionType) -> Iterator[object]:
        if str(function.__module__).partition(".")[0] in (_PACKAGE, "torch", "transformers"):
            return
        self._cells += (cells := function.__closure__ or ())
        names = [name for name in _names_in(function.__code__) if name in function.__globals__]
        self._globals += [(function.__globals__, name) for name in names]
        yield from (*map(_contents, cells), *map(function.__globals__.get, names), function.__defaults__, function.__kwdefaults__)

    def _look(self) -> tuple[list[object], list[int]]:
        members = [
            *itertools.chain.from_iterable(self._collections),
            *map(_contents, self._cells),
            *itertools.starmap(dict.get, self._globals),
        ]
        return members, [*map(len, self._sized), *map(Tensor.data_ptr, self._tensors), *(each._version for each in self._on_host)]


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            yield from _names_in(inner)


def _contents(cell: types.CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:  # not assigned yet
        return None
