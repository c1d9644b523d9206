"""Whether our steps give what the installed release of transformers gives.

A release that we test, with its files as published, does. Any other is compared once, on a small twin of the
model, in a process of its own: no patch, hook or GPU kernel of this one can then sway a verdict that is kept
on disk.
"""

import base64
import contextlib
import functools
import hashlib
import importlib.metadata
import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any, NamedTuple

import transformers

from ..._files import read_cached, write_cached
from ..families import known_class
from .twin import OTHER_FAMILY, twin_of

TESTED = ("5.17.0", "5.27.1")
comparing = False  # true in the process that compares
_PACKAGE = Path(__file__).parents[2]
_SHARED_CODE = ("*.py", "generation/*.py", "integrations/*.py", "utils/*.py")
_SECONDS = 300


class Verdict(NamedTuple):
    """What keeps our step from standing in for that release's `forward`, and our loop for its `generate`."""

    step: str | None = None
    generate: str | None = None


def verdict_on(model: Any | None) -> Verdict:
    """The verdict on our step, for a model of a known family. Else, and for None, that on the capture of a
    model's own step.
    """
    kind = known_class(model)
    digest, tested = _release(_family(kind))
    if tested or comparing:
        return Verdict()
    twin = twin_of(kind, model.config) if kind and model is not None else OTHER_FAMILY
    return _verdict(digest, json.dumps(twin, sort_keys=True, default=str))


def is_tested(model: Any) -> bool:
    """Whether the files that a model's `generate` runs are those of a release that we test."""
    return _release(_family(known_class(model)))[1]


def _family(kind: type | None) -> str:
    return kind.__module__.split(".")[2] if kind else OTHER_FAMILY["config"]["model_type"]


@functools.cache
def _release(family: str) -> tuple[str, bool]:
    """A digest of the files that a family's `generate` runs, and whether they are those of a
    tested release.
    """
    root = Path(transformers.__file__).parent
    paths = sorted(
        path for pattern in (*_SHARED_CODE, f"models/{family}/*.py") for path in root.glob(pattern)
    )
    found = {f"transformers/{path.relative_to(root)},sha256={_digest(path.read_bytes())}" for path in paths}
    published: set[str] = set()
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        distribution = importlib.metadata.distribution("transformers")
        if distribution.version == transformers.__version__ and distribution.version in TESTED:
            published = {
                line.rpartition(",")[0] for line in (distribution.read_text("RECORD") or "").splitlines()
            }
    return _digest(repr((transformers.__version__, sorted(found))).encode()), bool(
        found
    ) and found <= published


def _digest(content: bytes) -> str:
    """A SHA-256 digest, as a wheel's RECORD writes it."""
    return base64.urlsafe_b64encode(hashlib.sha256(content).digest()).rstrip(b"=").decode()


@functools.cache
def _verdict(release: str, twin: str) -> Verdict:
    ours = b"".join(path.read_bytes() for path in sorted(_PACKAGE.rglob("*.py")))
    name = f"releases/{hashlib.sha256(ours + release.encode() + twin.encode()).hexdigest()[:32]}.json"
    if (found := _parsed(read_cached(name) or b"")) is None:
        try:
            content = _compare(twin)
        except (
            OSError,
            subprocess.SubprocessError,
        ) as error:  # says nothing of the release, so it is not kept
            content = json.dumps([f"the comparison could not run ({type(error).__name__})"] * 2).encode()
        else:
            write_cached(name, content)
        found = _parsed(content) or Verdict(*["the comparison gave no verdict"] * 2)
    remedy = f"install transformers=={TESTED[-1]}, or a newer specialized-decode"
    return Verdict(
        *(
            each and f"transformers {transformers.__version__} is untested, and {each}; {remedy}"
            for each in found
        )
    )


def _parsed(content: bytes) -> Verdict | None:
    try:
        step, generate = json.loads(content)
    except (ValueError, TypeError):
        return None
    return Verdict(step, generate) if all(isinstance(each, str | None) for each in (step, generate)) else None


def _compare(twin: str) -> bytes:
    paths = [str(Path(transformers.__file__).parents[1]), str(_PACKAGE.parent), *filter(None, sys.path)]
    environment = {
        name: value for name, value in os.environ.items() if not name.startswith("SPECIALIZED_DECODE")
    }
    environment |= {"PYTHONPATH": os.pathsep.join(paths), "CUDA_VISIBLE_DEVICES": "", "HF_HUB_OFFLINE": "1"}
    command = [sys.executable, "-P", "-m", f"{_PACKAGE.name}.cli.release_comparison"]
    done = subprocess.run(
        command, input=twin.encode(), env=environment, capture_output=True, check=True, timeout=_SECONDS
    )
    return done.stdout.rstrip().rpartition(b"\n")[2]
