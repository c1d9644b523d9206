"""Remembers what was read from a model, and notices when any of it is no longer the same."""

import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import chain, compress, repeat
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

_PLAIN = (bool, int, float, str, type(None), torch.dtype, torch.device)
_LAYOUT: tuple[Callable[[Tensor], Any], ...] = (Tensor.data_ptr, Tensor.stride, Tensor.numel, operator.attrgetter("dtype"))


class Reads:
    """The places that a proof or a binding has looked at."""

    def __init__(self) -> None:
        self.entries: dict[tuple[int, object], dict[Any, Any]] = {}
        self.vacancies: dict[tuple[int, object], dict[Any, Any]] = {}
        self.attributes: dict[tuple[int, str], object] = {}
        self.kinds: dict[int, object] = {}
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

    def kind(self, owner: object) -> None:
        self.kinds[id(owner)] = owner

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
        self._typed, self._tensors = [*reads.kinds.values()], [*reads.tensors.values()]
        self._objects, self._structure, self._layouts = [*self._read_objects()], self._read_structure(), self._read_layouts()
        self.has_changed = False

    def changed(self) -> bool:
        """Whether anything differs now, or did at an earlier look."""
        self.has_changed = (
            self.has_changed
            or any(self._empty)
            or self._read_structure() != self._structure
            or any(map(dict.get, *self._vacancies))
            or (any(map(operator.is_not, self._read_objects(), self._objects)) and self._replaced())
            or self._read_layouts() != self._layouts
        )
        return self.has_changed

    def has_moved(self) -> bool:
        """A quick look at the tensors' addresses alone."""
        with torch._C.DisableTorchFunction():
            return [*map(Tensor.data_ptr, self._tensors)] != self._layouts[: len(self._tensors)]

    def _replaced(self) -> bool:
        """An equal number or string is as good as the same one."""
        objects = [*self._read_objects()]
        others = compress(zip(objects, self._objects, strict=True), map(operator.is_not, objects, self._objects))
        if any(type(new) not in _PLAIN or type(new) is not type(old) or new != old for new, old in others):
            return True
        self._objects = objects
        return False

    def _read_structure(self) -> list[Any]:
        return [*map(type, self._typed), *map(len, self._sized)]

    def _read_objects(self) -> Iterator[Any]:
        entries, attributes = map(dict.get, self._tables, self._keys), map(getattr, self._owners, self._names, repeat(None))
        return chain(entries, attributes, *self._views)

    def _read_layouts(self) -> list[Any]:
        with torch._C.DisableTorchFunction():
            return [*chain.from_iterable(map(read, self._tensors) for read in _LAYOUT)] if self._tensors else []


class DeviceUse(torch.overrides.TorchFunctionMode):
    """Notices whether some code gives a tensor of a device to torch, as any write to one must. It changes no result."""

    def __init__(self, device: torch.device) -> None:
        self._device, self.seen = device, False

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not self.seen and getattr(function, "__name__", None) != "__get__":  # such as of `device` or `shape`
            self.seen = any(isinstance(each, Tensor) and each.device == self._device for each in tree_leaves((args, kwargs)))
        return function(*args, **kwargs or {})
