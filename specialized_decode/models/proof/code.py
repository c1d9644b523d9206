"""Follows the code that some methods of a class would run, and proves that all of it is a known library's
own.

It goes through decorators, the methods and properties of `self`, and globals. Each name must hold what the
library's file binds it to. It ends at torch's functions, which only have to be torch's.
"""

import functools
import inspect
import sys
from dataclasses import dataclass
from pathlib import Path
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import nn

from ...errors import UnsupportedError
from .source import closure_of, described, home_of, instructions, nested_code, package_of, source_of
from .watch import Reads, Watch

LIBRARIES = (
    "torch",
    "transformers",
    "kernels",
    "peft",
    "torchao",
    "bitsandbytes",
)  # transformers depends on the third
_OWN_MODULES = f"{package_of(__name__)}.models.quantized.modules"
_KERNEL_PACKAGES = (
    "fla",
    "causal_conv1d",
    "mamba_ssm",
)  # transformers' decorators prefer theirs, where installed
_NO_ARITHMETIC = (
    "transformers.utils.",
    "kernels.",
    "contextlib",
)  # they dispatch, log, and ask what is installed
_TORCH = f"{Path(torch.__file__).parent}/"
_RECEIVERS = ("self", "module")  # attention functions say the second
_TRAINING_ONLY = ("loss", "checkpointing")


class UnprovenError(Exception):
    """Some code is not a known library's. The message says which."""


@dataclass(frozen=True)
class Proof:
    reason: str | None  # why there is none
    reads: Reads
    watch: Watch
    methods: frozenset[str]  # that were followed, and that an instance could shadow
    called: frozenset[str]  # all that the code takes from `self`
    attributes: frozenset[str]  # that the code may read, of any object
    forward: frozenset[CodeType]  # of the class's `forward` and of its decorators
    registries: tuple[Any, ...]  # of attention, mask and experts functions, from which a config chooses


_proofs: dict[tuple[object, ...], Proof] = {}


def prove(kind: type, *roots: Any, deep: bool = True) -> Proof:
    """Proves that the code reached from some roots in a class is a known library's.

    Each root is a method's name, or a function that takes an instance.

    A proof is kept for as long as it holds.

    Without `deep`, it covers the roots and their decorators, whatever they call.
    """
    if (proof := _proofs.get(key := (kind, deep, *roots))) is None or proof.watch.changed():
        proof = _Walk(kind, deep).proof(roots)
        is_global = getattr(sys.modules.get(kind.__module__), kind.__name__, None) is kind
        # Anything else might keep a whole model alive.
        if is_global and proof.reason is None and all(isinstance(root, str | FunctionType) for root in roots):
            _proofs[key] = proof
    return proof


def check_instance(value: object, *roots: str) -> None:
    """Checks that these methods of an object, such as a cache or a processor, are its library's own."""
    proof = prove(type(value), *roots)
    if proof.reason:
        raise UnsupportedError(proof.reason)
    # A module's `forward` is judged with the module.
    for name in sorted(proof.methods.intersection(getattr(value, "__dict__", ())) - {"forward"}):
        if not is_restored(value, name):
            raise UnsupportedError(f"its {name} has been replaced")


def is_restored(value: object, name: str) -> bool:
    """Whether an instance holds its class's own method, as it does once a patch has been undone by
    assignment.
    """
    method = vars(value)[name]
    is_the_classes = getattr(method, "__func__", None) is getattr(type(value), name)
    return is_the_classes and getattr(method.__self__, "__dict__", None) is vars(value)


def is_known(module: str | None) -> bool:
    """Whether a Python module is a known library's, or the one that has our quantized layers."""
    return package_of(module) in LIBRARIES or module == _OWN_MODULES


def is_training_only(name: str) -> bool:
    return any(word in name for word in _TRAINING_ONLY)


class _Walk:
    def __init__(self, kind: type, deep: bool) -> None:
        self.kind, self.deep, self.reads = kind, deep, Reads()
        self.methods, self.attributes, self.forward = set[str](), set[str](), set[CodeType]()
        self.called = set[str]()
        self.registries: list[Any] = []
        self.reached: dict[FunctionType, set[CodeType]] = {}

    def proof(self, roots: tuple[Any, ...]) -> Proof:
        reason = None
        try:
            for root in roots:
                if isinstance(root, str):
                    self.method(root)
                else:
                    self.callable(root, "the function")
        except UnprovenError as error:
            reason = str(error)
        return Proof(
            reason,
            self.reads,
            Watch(self.reads),
            frozenset(self.methods),
            frozenset(self.called),
            frozenset(self.attributes),
            frozenset(self.forward),
            tuple(self.registries),
        )

    def method(self, name: str) -> None:
        """Follows an attribute of `self`, if the class has code for it."""
        if name in self.methods or is_training_only(name):
            return
        self.called.add(name)
        holders = [each for each in self.kind.__mro__ if name in vars(each)]
        held = vars(holders[0])[name] if holders else None
        self.reads.attribute(self.kind, name)
        if not (callable(held) or isinstance(held, classmethod | property)) or isinstance(held, type):
            return
        self.methods.add(name)
        for holder in holders:
            codes = self.definition(holder, name)
            if name == "forward" and holder is holders[0]:
                self.forward = codes
            if not any("super" in code.co_names for code in codes):
                return

    def definition(self, holder: type, name: str) -> set[CodeType]:
        held, place = vars(holder)[name], f"{holder.__name__}.{name}"
        if inspect.ismethoddescriptor(held) and hasattr(held, "__objclass__"):  # written in C
            return set()
        self.reads.attribute(holder, name)
        if isinstance(held, classmethod | staticmethod | property):
            held = held.fget if isinstance(held, property) else held.__func__
        codes = self.callable(held, place, descend=holder is not nn.Module)
        if is_known(holder.__module__):
            self.require(codes, holder.__module__, f"{holder.__qualname__}.{name}", held, place)
        return codes

    def require(self, codes: set[CodeType], module: str, name: str, value: object, place: str) -> None:
        """Checks that the definition of a name, if the module's file has one, is among the `codes`."""
        if (defined := source_of(module).codes.get(name)) and codes.isdisjoint(defined):
            raise UnprovenError(f"{place} has been replaced by {described(value)}")

    def callable(self, value: Any, place: str, *, descend: bool = False) -> set[CodeType]:
        """Follows a callable and gives its code, with that of the functions that it wraps.

        Only with `descend` are torch's followed.
        """
        if isinstance(value, MethodType | functools.partial):
            inner = value.__func__ if isinstance(value, MethodType) else value.func
            self.callable(inner, place)
            return set()  # its arguments are not the definition's
        if isinstance(value, FunctionType):
            return self.function(value, place, descend)
        if isinstance(value, BuiltinFunctionType):
            return set()
        if type(value) is self.kind:
            return set()
        if isinstance(value, nn.Module):  # an activation, or a function that a hub kernel may stand in for
            if self.reads.entry(vars(value), "forward") is not None:
                raise UnprovenError(f"{place} has a forward of its own")
            return set(self.include(prove(type(value), "forward")).forward)
        package = package_of(type(value).__module__)
        if package == "functools" and hasattr(value, "__wrapped__"):  # a cache
            return self.callable(value.__wrapped__, place)
        if package in ("torch", "triton"):  # an operator or a kernel
            body = getattr(value, "_init_fn", None) or getattr(value, "fn", None)
            return set() if body is None else self.callable(body, place)
        raise UnprovenError(f"{place} is {described(value)}")

    def function(self, function: FunctionType, place: str, descend: bool) -> set[CodeType]:
        if function in self.reached:
            return self.reached[function]
        code, package = self.reads.code(function), package_of(function.__globals__.get("__name__"))
        self.reached[function] = codes = {code}
        if package == "torch" and not descend:
            known = code.co_filename.startswith(_TORCH)
        else:
            known = (is_known(home := home_of(function)) or package == "contextlib") and home is not None
        if not known:
            raise UnprovenError(f"{place} is {described(function)}")
        codes |= self.wrapped_by(function, place, descend)
        matters = (
            descend if package == "torch" else not function.__globals__["__name__"].startswith(_NO_ARITHMETIC)
        )
        if self.deep and matters:
            self.body(function)
        return codes

    def wrapped_by(self, function: FunctionType, place: str, descend: bool) -> set[CodeType]:
        codes = set[CodeType]()
        for value in closure_of(function).values():
            if _is_registry(value):
                self.registry(value)
            elif callable(value) and not isinstance(value, type) and not _is_preferred_kernel(value):
                codes |= self.callable(value, place, descend=descend)
        return codes

    def body(self, function: FunctionType) -> None:
        for code in nested_code(function.__code__):
            self.attributes.update(code.co_names, (each for each in code.co_consts if isinstance(each, str)))
            for is_global, (name, *attributes) in _dotted_names(code):
                if is_global:
                    self.global_name(function.__globals__, name, attributes)
                elif name in _RECEIVERS and attributes:
                    self.method(attributes[0])

    def global_name(self, table: dict[str, Any], name: str, attributes: list[str]) -> None:
        module, value = table["__name__"], table.get(name)
        source, place = source_of(module), f"{module.rpartition('.')[2]}.{name}"
        imported = source.imports.get(name)
        if _is_registry(value):
            self.registry(self.reads.entry(table, name))
        if is_training_only(name) or not (
            name in source.codes or (imported and imported.package in LIBRARIES)
        ):
            return
        self.reads.entry(table, name)
        if (
            imported
            and imported.package == "torch"
            and attributes
            and not isinstance(value, ModuleType | type)
        ):
            raise UnprovenError(f"{place} is {described(value)}")
        if isinstance(value, ModuleType):
            self.in_module(value, attributes)
        elif isinstance(value, type):
            if package_of(value.__module__) not in LIBRARIES:
                raise UnprovenError(f"{place} is {value.__module__}.{value.__qualname__}")
        elif callable(value):
            codes = self.callable(value, place)
            if not imported:
                self.require(codes, module, name, value, place)
            elif imported.name not in {code.co_name for code in codes} and _is_another(value, imported.name):
                raise UnprovenError(f"{place} has been replaced by {described(value)}")

    def in_module(self, module: ModuleType, attributes: list[str]) -> None:
        for name in attributes:
            if name not in vars(module) or package_of(module.__name__) not in LIBRARIES:
                return
            value, place = self.reads.entry(vars(module), name), f"{module.__name__}.{name}"
            if not isinstance(value, ModuleType):
                if callable(value) and not isinstance(value, type):
                    self.callable(value, place)
                    if _is_another(value, name):
                        raise UnprovenError(f"{place} has been replaced by {described(value)}")
                return
            module = value

    def registry(self, registry: Any) -> None:
        if not any(registry is each for each in self.registries):
            self.registries.append(registry)
            self.include(prove(type(registry), "get_interface", "__getitem__"))

    def include(self, proof: Proof) -> Proof:
        self.reads.update(proof.reads)
        if proof.reason:
            raise UnprovenError(proof.reason)
        return proof


def _is_registry(value: object) -> bool:
    return hasattr(type(value), "_global_mapping")


def _is_preferred_kernel(value: Any) -> bool:
    """Whether a value is a function of a kernel package, under no decorator but that package's or torch's."""
    outermost = package_of(value.__globals__.get("__name__")) if isinstance(value, FunctionType) else "torch"
    return package_of(getattr(value, "__module__", None)) in _KERNEL_PACKAGES and outermost in (
        *_KERNEL_PACKAGES,
        "torch",
    )


def _is_another(value: Any, name: str) -> bool:
    """Whether a function stands under another name than its own. torch has `logsigmoid` for `log_sigmoid`,
    and the like.
    """
    return not getattr(value, "__name__", name).replace("_", "").endswith(name.replace("_", ""))


@functools.lru_cache(maxsize=4096)
def _dotted_names(code: CodeType) -> list[tuple[bool, list[str]]]:
    """Each `a.b.c` that the code loads, after whether `a` is a global."""
    found, in_name = list[tuple[bool, list[str]]](), False
    for step in instructions(code):
        if in_name and step.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            found[-1][1].append(step.argval)
        elif in_name := "LOAD_FAST" in step.opname or step.opname in ("LOAD_GLOBAL", "LOAD_DEREF"):
            last = (
                step.argval[-1] if isinstance(step.argval, tuple) else step.argval
            )  # one instruction may load two
            found.append((step.opname == "LOAD_GLOBAL", [last]))
    return found
