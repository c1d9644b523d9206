"""Remembers what was read from a model, and notices when any of it is no longer the same."""

import contextlib
import gc
import operator
import sys
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping
from itertools import chain, compress, repeat
from types import CodeType, FunctionType
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch._C._dynamo.guards import TensorGuards, dict_version

K = TypeVar("K")
Places = dict[tuple[int, object], dict[Any, Any]]  # each table, by its id and a key in it

_PLAIN = (bool, int, float, str, type(None), torch.dtype, torch.device)
# Whether some tensors lie at some addresses. A CUDA build has a loop in C for that, for its own graphs.
_are_at: Callable[[list[Tensor], list[Any], list[int]], bool] = getattr(
    torch._C,
    "_tensors_data_ptrs_at_indices_equal",
    lambda tensors, addresses, _: [*map(Tensor.data_ptr, tensors)] == addresses,
)


class Reads:
    """The places that a proof or a binding has looked at."""

    def __init__(self) -> None:
        self.entries: Places = {}
        self.vacancies: Places = {}
        self.attributes: dict[tuple[int, str], object] = {}
        self.functions: dict[FunctionType, None] = {}
        self.kinds: dict[int, object] = {}
        self.sizes: dict[int, Any] = {}
        self.containers: dict[int, Any] = {}
        self.tensors: dict[int, Tensor] = {}

    def entry(self, table: dict[Any, Any], key: object) -> Any:
        """`table[key]`, or None."""
        self.entries[id(table), key] = table
        return table.get(key)

    def collection(self, table: dict[Any, Any], key: object) -> None:
        """Notes an entry with its members.

        One that is empty or missing, as most tables of hooks are, costs less to look at.
        """
        if table.get(key):
            self.members(self.entry(table, key))
        else:
            self.vacancies[id(table), key] = table

    def attribute(self, owner: object, name: str) -> Any:
        """`owner.name`, or None.

        A class's attribute is noted in the dicts that it is looked up in. Any other must be the same object
        at each lookup, as a bound method is not.
        """
        self.attributes[id(owner), "__mro__" if isinstance(owner, type) else name] = owner
        for each in owner.__mro__ if isinstance(owner, type) else ():
            (table,) = gc.get_referents(vars(each))  # behind the read-only view
            self.entry(table, name)
            if name in table:
                break
        return getattr(owner, name, None)

    def code(self, function: FunctionType) -> CodeType:
        self.functions[function] = None
        return function.__code__

    def kind(self, owner: object) -> None:
        """Notes an object's class, and which dict holds its attributes."""
        self.kinds[id(owner)] = owner

    def size(self, container: Any) -> None:
        self.sizes[id(container)] = container

    def members(self, container: Any) -> None:
        self.containers[id(container)] = container

    def layout(self, tensor: Tensor) -> None:
        """Notes a tensor's address, strides, size and dtype. Values need no notice, because they are read in
        place.
        """
        if type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__ and torch._C._has_storage(tensor):
            self.tensors[id(tensor)] = tensor

    def update(self, other: "Reads") -> None:
        for name, places in vars(other).items():
            vars(self)[name].update(places)


class _Objects:
    """Remembers the objects that `read` gives, which must always be equally many."""

    def __init__(self, read: Callable[[], Iterable[Any]]) -> None:
        self._read, self._held = read, [*read()]

    def replaced(self) -> bool:
        """Whether any object is another than it was. An equal number or string is as good as the same one."""
        if not any(map(operator.is_not, self._read(), self._held)):
            return False
        found = [*self._read()]
        others = compress(zip(found, self._held, strict=True), map(operator.is_not, found, self._held))
        if any(type(new) not in _PLAIN or type(new) is not type(old) or new != old for new, old in others):
            return True
        self._held = found
        return False


class _Tables:
    """The places that lie in dicts, or in other containers. Each look is a few loops in C."""

    def __init__(self, entries: Places, vacancies: Places, sized: list[Any], containers: list[Any]) -> None:
        tables, keys = [*entries.values()], [key for _, key in entries]
        views = [*containers, *(each.values() for each in containers if isinstance(each, Mapping))]
        self._vacancies = [*vacancies.values()], [key for _, key in vacancies]
        self._sized = [*sized, *containers]
        self._sizes = [*map(len, self._sized)]
        self._objects = _Objects(lambda: chain(map(dict.get, tables, keys), *views))

    def vacant(self) -> list[Any]:
        """The collections that are there, and must stay empty."""
        return [each for each in map(dict.get, *self._vacancies) if each is not None]

    def changed(self) -> bool:
        return (
            [*map(len, self._sized)] != self._sizes
            or any(map(dict.get, *self._vacancies))
            or self._objects.replaced()
        )


class _Parts:
    """The code of some functions, and the class and the `__dict__` of some objects.

    They are read one by one only if anything that those refer to is new, which one call tells. Each read of
    `__code__` would call the audit hooks, of which torch's dependencies install one.
    """

    def __init__(self, functions: list[FunctionType], instances: list[object]) -> None:
        codes = operator.attrgetter("__code__")
        self._parts = _Objects(lambda: [*map(codes, functions), *map(type, instances), *map(vars, instances)])
        self._owners = *functions, *instances
        self._referents = gc.get_referents(*self._owners)

    def changed(self) -> bool:
        found = gc.get_referents(*self._owners)
        with contextlib.suppress(Exception):  # a new tensor among them cannot be compared
            if found == self._referents:
                return False
        if self._parts.replaced():
            return True
        self._referents = found
        return False


class _Layouts:
    """The addresses, shapes, strides and dtypes of some tensors.

    `torch.compile`'s guard checks the last three in one call. It also fails for what does not matter here,
    such as `requires_grad` and the thread's modes, and only then are they compared one by one.
    """

    def __init__(self, tensors: list[Tensor]) -> None:
        self._tensors, self._arguments, self._all = tensors, tuple(tensors), [*range(len(tensors))]
        with torch._C.DisableTorchFunction():
            self._addresses, self._layouts = [*map(Tensor.data_ptr, tensors)], self._read()
            self._guard = self._new_guard()

    def changed(self) -> bool:
        with torch._C.DisableTorchFunction():
            if not _are_at(self._tensors, self._addresses, self._all):
                return True
            if not self._guard.check(*self._arguments):
                if self._read() != self._layouts:
                    return True
                self._guard = self._new_guard()
        return False

    def _read(self) -> list[object]:
        return [(each.shape, each.stride(), each.dtype) for each in self._tensors]

    def _new_guard(self) -> Any:
        return TensorGuards(*self._tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)


class _Writes:
    """Tells in one look whether any dict has been written to whose version has ever been asked for.

    All versions come from one counter. So if two writes of our own take its next two values, there was no
    other. In Python 3.11 every dict counts, and there nearly always was.
    """

    def __init__(self) -> None:
        self._probes = {0: 0}, {0: 0}
        self._quiet = 0, 0  # from one version to another; a single attribute, so that threads need no lock

    def epoch(self) -> int:
        """The same number as before only if there has been no write since."""
        (since, until), (one, other) = self._quiet, self._probes
        one[0] += 1
        other[0] += 1
        first, last = dict_version(one), dict_version(other)
        since = since if (first, last) == (until + 1, until + 2) else last
        self._quiet = since, last
        return since


_writes = _Writes()


class Watch:
    """Looks again at the places in a `Reads`, before every call and after each turn of the caller's code.

    Most lie in plain dicts. Those are opened only if one has been written to, which its version says, as in
    the guards of `torch.compile`.
    """

    def __init__(self, reads: Reads) -> None:
        entries, other_entries = _by_version(reads.entries)
        vacancies, other_vacancies = _by_version(reads.vacancies)
        sized, other_sized = _by_version(reads.sizes)
        containers, other_containers = _by_version(reads.containers)
        self._dicts = [
            *{
                id(each): each for part in (entries, vacancies, sized, containers) for each in part.values()
            }.values()
        ]
        self._versions = [*map(dict_version, self._dicts)]
        self._in_dicts = _Tables(entries, vacancies, [*sized.values()], [*containers.values()])
        self._note_vacant()
        self._epoch: int | None = None
        others = other_entries, other_vacancies, [*other_sized.values()], [*other_containers.values()]
        owners, names = [*reads.attributes.values()], [name for _, name in reads.attributes]
        self._looks: list[Callable[[], bool]] = []
        if any(others):
            self._looks.append(_Tables(*others).changed)
        if owners:
            self._looks.append(_Objects(lambda: map(getattr, owners, names, repeat(None))).replaced)
        if reads.functions or reads.kinds:
            self._looks.append(_Parts([*reads.functions], [*reads.kinds.values()]).changed)
        if reads.tensors:
            self._looks.append(_Layouts([*reads.tensors.values()]).changed)
        self.has_changed = False

    def changed(self) -> bool:
        """Whether anything differs now, or did at an earlier look."""
        if not self.has_changed and (self._dicts_changed() or any(map(operator.call, self._looks))):
            self.has_changed = True
        return self.has_changed

    def _dicts_changed(self) -> bool:
        if (epoch := _writes.epoch()) == self._epoch:
            return any(self._vacant_unversioned)
        if (versions := [*map(dict_version, self._dicts)]) != self._versions:
            if self._in_dicts.changed():
                return True
            self._note_vacant()
            self._versions = versions
        if any(self._vacant):
            return True
        self._epoch = epoch
        return False

    def _note_vacant(self) -> None:
        """An empty `OrderedDict`, as a table of hooks is, gets a new version with its first member."""
        self._vacant = vacant = self._in_dicts.vacant()
        self._vacant_unversioned = [each for each in vacant if type(each) is not OrderedDict]
        for each in vacant:
            if type(each) is OrderedDict:
                dict_version(each)


def _by_version(places: dict[K, Any]) -> tuple[dict[K, Any], dict[K, Any]]:
    """Splits places into those whose container has a version that tells of every change, and the others.

    A version misses an `OrderedDict`'s order, the first `update` of an empty dict, and in Python 3.13 a new
    attribute value.
    """
    if sys.version_info >= (3, 13):
        return {}, places
    versioned = {place: each for place, each in places.items() if type(each) is dict and each}
    return versioned, {place: each for place, each in places.items() if place not in versioned}
