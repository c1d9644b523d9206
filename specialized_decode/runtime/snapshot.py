"""Notices a change in the Python state that some code can reach. A graph freezes that state, and skips what writes to it."""

import functools
import itertools
import operator
import random
import sys
import sysconfig
import types
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

_DEPTH = 10  # references from the nearest module
_LARGE = 1024  # of a container with more members, such as a vocabulary, only the length is kept
_PLAIN = (bool, int, float, str, bytes, type(None), torch.dtype, torch.device)
_OPAQUE = (Iterator, random.Random, np.random.Generator, np.random.RandomState)  # they change, and do not show it
_PACKAGE = __name__.partition(".")[0]
_INSTALLED = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})


@functools.cache
def _is_users(module: str) -> bool:
    """A library's globals and classes are taken to hold no settings. Its objects are followed like any other."""
    path = getattr(sys.modules.get(module), "__file__", None)
    if path is None:
        return module == "__main__" or module not in sys.stdlib_module_names
    return module.partition(".")[0] != _PACKAGE and not path.startswith(_INSTALLED) and "site-packages" not in path


class Snapshot:
    """Follows attributes, containers, closures, and the user's own classes and globals. A tensor counts by its address."""

    def __init__(self, roots: Iterable[object]) -> None:
        self._opaque = False
        self._empty: list[Any] = []
        self._sized: list[Any] = []
        self._collections: list[Iterable[Any]] = []
        self._attributes: list[tuple[object, str, None]] = []
        self._globals: list[tuple[dict[str, Any], str]] = []
        self._tensors: list[Tensor] = []
        self._on_host: list[Tensor] = []
        self._arrays: list[np.ndarray[Any, Any]] = []
        seen, waiting = dict[int, object](), deque((root, 0) for root in roots)
        while waiting:
            value, depth = waiting.popleft()
            depth = 0 if isinstance(value, nn.Module) else depth
            if depth <= _DEPTH and id(value) not in seen and not isinstance(value, _PLAIN):
                seen[id(value)] = value
                waiting.extend((inner, depth + 1) for inner in self._note(value))
        self._members, self._numbers = self._look()  # held, so that no new object can take an old one's id

    def changed(self) -> bool:
        if self._opaque or any(self._empty):
            return True
        members, numbers = self._look()
        others = itertools.compress(zip(members, self._members, strict=False), map(operator.is_not, members, self._members))
        return numbers != self._numbers or any(type(a) not in _PLAIN or type(a) is not type(b) or a != b for a, b in others)

    def _note(self, value: Any) -> Iterator[object]:
        """Gives what `value` refers to."""
        if isinstance(value, dict | types.MappingProxyType | list | set | deque):
            (self._sized if value else self._empty).append(value)
            if 0 < len(value) <= _LARGE:
                self._collections.append(members := value.values() if isinstance(value, Mapping) else value)
                yield from members
        elif isinstance(value, tuple):
            yield from value[:_LARGE]
        elif isinstance(value, types.MethodType | types.BuiltinMethodType | classmethod | staticmethod | property):
            yield from (getattr(value, name, None) for name in ("__self__", "__func__", "fget"))
        elif isinstance(value, functools.partial):
            yield from (value.func, value.args, value.keywords)
        elif isinstance(value, types.FunctionType):
            yield from self._note_function(value)
        elif isinstance(value, type):
            yield from (vars(kind) for kind in value.__mro__ if _is_users(kind.__module__))
        elif isinstance(value, types.ModuleType):
            self._opaque |= value.__name__ in ("random", "time")
        elif isinstance(value, np.ndarray):
            self._arrays.append(value)
        elif not type(value).__module__.startswith((_PACKAGE, "logging")):
            yield from self._note_object(value)

    def _note_object(self, value: Any) -> Iterator[object]:
        self._opaque |= isinstance(value, _OPAQUE)
        if isinstance(value, Tensor) and type(value).__torch_dispatch__ is Tensor.__torch_dispatch__:
            self._tensors += [value] * torch._C._has_storage(value)
            self._on_host += [value] * (value.is_cpu and not value.is_inference())
        yield from (getattr(value, "__dict__", None), type(value))
        for kind in type(value).__mro__ if hasattr(type(value), "__slots__") else ():
            slots = [(value, name, None) for name, each in vars(kind).items() if isinstance(each, types.MemberDescriptorType)]
            self._attributes += slots
            yield from itertools.starmap(getattr, slots)

    def _note_function(self, function: types.FunctionType) -> Iterator[object]:
        if str(function.__module__).partition(".")[0] in (_PACKAGE, "torch", "transformers"):
            return
        cells = [(cell, "cell_contents", None) for cell in function.__closure__ or () if cell != types.CellType()]
        self._attributes += cells
        found = [*itertools.starmap(getattr, cells), function.__defaults__, function.__kwdefaults__]
        if _is_users(str(function.__module__)):
            names, tables = set(_names_in(function.__code__)), [function.__globals__]
            self._opaque |= "random" in names  # as in np.random
            named = (*found, *map(function.__globals__.get, names))
            tables += [vars(each) for each in named if isinstance(each, types.ModuleType) and _is_users(each.__name__)]
            self._globals += (own := [(table, name) for table in tables for name in names if name in table])
            found += itertools.starmap(dict.get, own)
        yield from found

    def _look(self) -> tuple[list[object], list[object]]:
        members = [
            *itertools.chain.from_iterable(self._collections),
            *itertools.starmap(getattr, self._attributes),
            *itertools.starmap(dict.get, self._globals),
        ]
        numbers = [*map(len, self._sized), *map(Tensor.data_ptr, self._tensors), *(each._version for each in self._on_host)]
        return members, [*numbers, *(hash(each.tobytes()) for each in self._arrays)]


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            yield from _names_in(inner)
