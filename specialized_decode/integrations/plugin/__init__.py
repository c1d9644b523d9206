"""The entry points that vLLM and SGLang load in every process.

Without SPECIALIZED_DECODE=1 they import nothing.
"""

import importlib
import logging
import os

from ...errors import first_line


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


def stay_stock(engine: str, reason: str) -> None:
    log_of(engine).warning("specialized-decode leaves the model stock: %s", reason)
