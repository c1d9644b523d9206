"""Remembers what was read from a model, and notices when any of it is no longer the same."""

import operator
from collections.abc import Iterable, Mapping
from itertools import chain, compress, repeat
from typing import Any

import torch
from torch import Tensor

_PLAIN = (bool, int, float, str, type(None), torch.dtype, torch.device)
_DTYPE = operator.attrgetter("dtype")


class Reads:
    """The places that a proof or a binding has looked at."""

    def __init__(self) -> None:
        self.entries: dict[tuple[int, object], dict[Any, Any]] = {}
        self.vacancies: dict[tuple[int, object], dict[Any, Any]] = {}
        self.attributes: dict[tuple[int, str], object] = {}
        self.sizes: dict[int, Any] = {}
        self.containers: dict[int, Any] = {}
        self.tensors: dict[int, Tensor] = {}

    def entry(self, table: dict[Any, Any], key: object) -> Any:
        """`table[key]`, or None."""
        self.entries[id(table), key] = table
        return table.get(key)

    def collection(self, table: dict[Any, Any], key: object) -> None:
        """An entry with its members. One that is empty or missing, as most tables of hooks are, costs less to look at."""
        if table.get(key):
            self.members(self.entry(table, key))
        else:
            self.vacancies[id(table), key] = table

    def attribute(self, owner: object, name: str) -> Any:
        """`owner.name`, or None. Each lookup must give the same object, as that of a bound method does not."""
        self.attributes[id(owner), name] = owner
        return getattr(owner, name, None)

    def size(self, container: Any) -> None:
        self.sizes[id(container)] = container

    def members(self, container: Any) -> None:
        self.containers[id(container)] = container

    def layout(self, tensor: Tensor) -> None:
        """The address, strides, size and dtype. Values need no notice, because they are read in place."""
        if type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__ and torch._C._has_storage(tensor):
            self.tensors[id(tensor)] = tensor

    def update(self, other: "Reads") -> None:
        for name, places in vars(other).items():
            vars(self)[name].update(places)


class Watch:
    """Looks at those places again. It runs before every call, so each look is a few loops in C."""

    def __init__(self, reads: Reads) -> None:
        self._tables, self._keys = [*reads.entries.values()], [key for _, key in reads.entries]
        self._vacancies = [*reads.vacancies.values()], [key for _, key in reads.vacancies]
        self._owners, self._names = [*reads.attributes.values()], [name for _, name in reads.attributes]
        filled = [each for each in reads.containers.values() if each]
        self._empty = [each for each in reads.containers.values() if not each]
        self._sized = [*reads.sizes.values(), *filled]
        self._views: list[Iterable[Any]] = [*filled, *(each.values() for each in filled if isinstance(each, Mapping))]
        self._tensors = [*reads.tensors.values()]
        self._objects, self._numbers = self._read_objects(), self._read_numbers()
        self.has_changed = False

    def changed(self) -> bool:
        """Whether anything differs now, or did at an earlier look."""
        if not self.has_changed:
            filled = any(self._empty) or any(map(dict.get, *self._vacancies))
            self.has_changed = filled or self._read_numbers() != self._numbers or self._replaced()
        return self.has_changed

    def _replaced(self) -> bool:
        objects = self._read_objects()
        if not any(map(operator.is_not, objects, self._objects)):
            return False
        others = compress(zip(objects, self._objects, strict=True), map(operator.is_not, objects, self._objects))
        if any(type(new) not in _PLAIN or type(new) is not type(old) or new != old for new, old in others):
            return True
        self._objects = objects
        return False

    def _read_objects(self) -> list[Any]:
        return [
            *map(dict.get, self._tables, self._keys),
            *map(getattr, self._owners, self._names, repeat(None)),
            *chain.from_iterable(self._views),
        ]

    def _read_numbers(self) -> list[Any]:
        tensors = self._tensors
        with torch._C.DisableTorchFunction():
            return [
                *map(len, self._sized),
                *map(Tensor.data_ptr, tensors),
                *map(Tensor.stride, tensors),
                *map(Tensor.numel, tensors),
                *map(_DTYPE, tensors),
            ]
