"""The entry points that vLLM and SGLang load in every process.

Without SPECIALIZED_DECODE=1 they import nothing.
"""

import contextlib
import importlib
import logging
import os
import warnings
from collections.abc import Iterator
from typing import Any

from ...errors import SlowPathWarning, first_line


def _load(engine: str) -> None:
    if os.environ.get("SPECIALIZED_DECODE", "").strip().lower() not in ("1", "true", "yes", "on"):
        return
    try:
        importlib.import_module(f"..{engine}.plugin", __name__).register()
    except Exception as error:  # nothing may stop the engine from starting
        stay_stock(engine, f"this version is not built as expected ({first_line(error)})")


def load_into_vllm() -> None:
    _load("vllm")


def load_into_sglang() -> None:
    _load("sglang")


def log_of(engine: str) -> logging.Logger:
    """Our logger. It lies under the engine's own, so that it has the engine's handlers."""
    return logging.getLogger(f"{engine}.specialized_decode")


@contextlib.contextmanager
def warnings_to_log(engine: str) -> Iterator[None]:
    """An engine's users read its log. Any other warning is shown as it would be."""
    others = warnings.showwarning

    def show(message: Warning | str, category: type[Warning], *where: Any) -> None:
        if issubclass(category, SlowPathWarning):
            log_of(engine).warning("specialized-decode: %s", message)
        else:
            others(message, category, *where)

    warnings.showwarning = show  # type: ignore[assignment]
    try:
        yield
    finally:
        warnings.showwarning = others


def stay_stock(engine: str, reason: str) -> None:
    log_of(engine).warning("specialized-decode leaves the model stock: %s", reason)
