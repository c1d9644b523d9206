"""Tells where a function comes from by its code, since `functools.wraps` copies every name that it has."""

import dis
import functools
import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any, NamedTuple


class Import(NamedTuple):
    package: str  # the top one
    name: str  # before any `as`


@dataclass(frozen=True)
class Source:
    """What the file of a Python module defines and imports."""

    module: str
    codes: Mapping[str, list[CodeType]]  # by qualified name

    @functools.cached_property
    def imports(self) -> Mapping[str, Import]:
        """By the name that they bind. Few modules are asked, and it takes a disassembly."""
        return dict(each for code in self.codes.get("<module>", ()) for each in _imports(code, self.module))


def package_of(module: object) -> str:
    return str(module).partition(".")[0]


@functools.cache
def source_of(module: str) -> Source:
    try:
        code = sys.modules[module].__spec__.loader.get_code(module)  # type: ignore[union-attr]
    except (AttributeError, KeyError, ImportError, OSError, SyntaxError):  # it has no file
        code = None
    if code is None:
        return Source(module, {})
    codes = defaultdict[str, list[CodeType]](list)
    for inner in nested_code(code):
        codes[inner.co_qualname].append(inner)
    return Source(module, dict(codes))


def nested_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested_code(constant)


def instructions(code: CodeType) -> list[dis.Instruction]:
    return [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]


def _imports(code: CodeType, module: str) -> Iterator[tuple[str, Import]]:
    steps, package = instructions(code), ""
    for level, step, following in zip(steps, steps[2:], steps[3:], strict=False):
        if step.opname == "IMPORT_NAME":
            package = package_of(module if level.argval else step.argval)
        if step.opname in ("IMPORT_NAME", "IMPORT_FROM") and following.opname == "STORE_NAME":
            yield following.argval, Import(package, step.argval)


def home_of(function: object) -> str | None:
    """The Python module whose file compiles to this function's very code, if it also runs in that module's
    globals.
    """
    if not isinstance(function, FunctionType):
        return None
    module, code = str(function.__globals__.get("__name__")), function.__code__
    if getattr(sys.modules.get(module), "__dict__", None) is not function.__globals__:
        return None
    return module if code in source_of(module).codes.get(code.co_qualname, ()) else None


def identity_of(function: Any, *packages: str) -> tuple[str, str] | None:
    """The module and the qualified name of a function of one of those packages."""
    if (
        not isinstance(function, FunctionType)
        or package_of(function.__globals__.get("__name__")) not in packages
    ):
        return None
    return (home, function.__code__.co_qualname) if (home := home_of(function)) else None


def closure_of(function: FunctionType) -> dict[str, Any]:
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    return {name: getattr(cell, "cell_contents", None) for name, cell in cells if cell != type(cell)()}


def described(value: Any) -> str:
    """Words for a reason: what a value really is, and where to find it."""
    value = value.func if isinstance(value, functools.partial) else getattr(value, "__func__", value)
    if isinstance(value, FunctionType):
        return f"{value.__code__.co_qualname} of {Path(value.__code__.co_filename).name}"
    return getattr(value, "__name__", None) or f"a {type(value).__name__}"
