"""Turns the option `draft` into a drafter. Nothing is downloaded for a checkpoint's own head."""

import contextlib
import glob
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, Generic, TypeVar

import huggingface_hub
import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from ..checkpoints.dflash import DFlashConfig, read_dflash
from ..checkpoints.drafter_tensors import DrafterTensors, loaded_bytes
from ..checkpoints.mtp import HEAD, read_head
from ..checkpoints.schemes import read_schemes
from ..checkpoints.shards import opened
from ..checkpoints.survey import by_module, is_quantized
from ..engine.drafter import Drafter, DrafterSource, NoDrafterError
from ..engine.model_runner import ModelRunner
from ..engine.packs import has_room
from ..errors import Error, InputError, UnsupportedError
from ..matrices import Matrix
from ..models.families import family_of
from ..models.model import Model
from ..spec import AttentionSpec
from ..speculative import lm_head
from ..speculative.dflash import DFlash, DFlashWeights
from ..speculative.mtp import MtpHead, MtpWeights
from .checkpoint import fetch_weights, weight_files
from .loading import parse_config, read_config
from .model_files import library_errors
from .quantization import find_quantization

W = TypeVar("W")
DraftOption = str | os.PathLike[str] | None

HEAD_OPTIONS = "auto", "mtp"  # of `draft`, for the checkpoint's own head
_BESIDE_INDEX = ("*mtp*.safetensors", "model_extra_tensors.safetensors")  # as quantizers add the head


def check_option(draft: object) -> None:
    is_bare_word = isinstance(draft, str) and "/" not in draft and not os.path.exists(draft)
    if not isinstance(draft, str | os.PathLike | Source | None) or (
        is_bare_word and draft not in HEAD_OPTIONS
    ):
        raise InputError(
            f'draft must be "auto", "mtp", None, or a DFlash folder or hub name, not {draft!r:.60}'
        )


def source_of(draft: "DraftOption | Source[Any]", host: Any) -> DrafterSource | None:
    """None for a model that is not to draft."""
    check_option(draft)
    if draft is None or isinstance(draft, Source):
        return draft
    if draft not in HEAD_OPTIONS:
        return DFlashSource.named(os.fsdecode(draft))
    is_hybrid = (family := family_of(host)) is not None and family.hybrid
    if draft == "mtp" and not is_hybrid:
        raise UnsupportedError(
            f"{type(host).__name__} has no MTP head that we run; Qwen3.5 and Qwen3-Next do"
        )
    if not is_hybrid or (draft == "auto" and not host.config.name_or_path):
        return None
    source = MtpSource(_folder_of(host), host.config.get_text_config(decoder=True))
    source.is_default = draft == "auto"
    return source


def check_drafter(draft: object, runner: ModelRunner | None) -> None:
    """Raises if a drafter that was asked for by name cannot run."""
    if draft not in (None, "auto") and not (runner and runner.drafter):
        error = runner.no_drafter if runner else None
        kind = InputError if isinstance(error, InputError) else UnsupportedError
        raise kind(f"cannot draft with {draft}: {error or 'the model has no planned step'}")


def _folder_of(host: Any) -> Path | None:
    """The checkpoint that a model was loaded from, if that is on disk."""
    if not (name := str(host.config.name_or_path or "")):
        return None
    if Path(name).is_dir():
        return Path(name).absolute()
    with contextlib.suppress(ValueError):  # it is no hub name either
        revision = getattr(host.config, "_commit_hash", None)
        found = huggingface_hub.try_to_load_from_cache(name, "config.json", revision=revision)
        return Path(found).parent if isinstance(found, str) else None
    return None


class Source(ABC, Generic[W]):
    """Reads a drafter when a model is first bound, and again for another device, dtype or shape.

    The drafter and its copy of the LM head may go stale, which costs only speed.
    """

    is_default = False

    def __init__(self, *arguments: object) -> None:
        self._arguments = arguments
        self._weights: dict[object, W] = {}  # the latest alone
        self._shrunk: tuple[object, Matrix] | None = None  # and what it was made from

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy reads the files for itself."""
        return type(self), self._arguments

    def bind(self, model: Model) -> Drafter:
        try:
            with library_errors("the drafter"):
                if (key := (model.embedding.device, model.embedding.dtype, model.spec)) not in self._weights:
                    self._weights, self._shrunk = {}, None
                    self._weights[key] = self._read(model)
                return self._drafter(self._weights[key], model, self._cheaper(model.drafters_lm_head()))
        except torch.OutOfMemoryError:
            self._weights = {}
            raise InputError("there is no memory for the drafter") from None

    @abstractmethod
    def _read(self, model: Model) -> W: ...

    @abstractmethod
    def _drafter(self, weights: W, model: Model, head: Matrix) -> Drafter: ...

    def _cheaper(self, weight: Matrix) -> Matrix:
        if not (isinstance(weight, Tensor) and lm_head.can_shrink(weight)):
            return weight
        # torch refuses to swap a tensor that has a weak reference of its own.
        origin = StorageWeakRef(weight.untyped_storage()), weight.storage_offset(), weight.shape
        if self._shrunk is None or self._shrunk[0] != origin:
            self._shrunk = None
            self._shrunk = origin, lm_head.in_int4(weight)
        return self._shrunk[1]


@contextlib.contextmanager
def _tensors(
    folder: Path, paths: Sequence[Path], model: Model, wanted: Callable[[str], object] = bool
) -> Iterator[DrafterTensors]:
    like, described = model.embedding, None
    with opened(paths, wanted) as shards:
        if not shards.headers:
            raise NoDrafterError(f"the checkpoint has no {'tensors' if wanted is bool else 'MTP head'}")
        size = loaded_bytes(shards) + lm_head.shrunk_bytes(model.drafters_lm_head())
        if like.is_cuda and not has_room(size, like.device):
            raise InputError(
                f"the drafter's {size / 1e6:,.0f} MB do not fit in the GPU's memory, with 1 GiB to spare"
            )
        if any(map(is_quantized, by_module(shards.headers).values())):
            fields = read_config(str(folder))
            described = find_quantization([fields, fields.get("text_config") or {}], str(folder))
        yield DrafterTensors(shards, read_schemes(described) if described else (), like)


def attention_of(model: Model) -> AttentionSpec:
    """The model's last attention layer, which its MTP head's is built like."""
    if not (specs := [each for each in model.spec.mixers if isinstance(each, AttentionSpec)]):
        raise NoDrafterError("the model has no attention layer")
    return specs[-1]


def _head_files(folder: Path) -> list[Path]:
    """Those that may hold it. Hidden ones, such as macOS leaves, do not."""
    beside = (folder / name for each in _BESIDE_INDEX for name in sorted(glob.glob(each, root_dir=folder)))
    return [*dict.fromkeys([*beside, *weight_files(folder)])]


class MtpSource(Source[MtpWeights]):
    def __init__(self, folder: Path | None, config: Any) -> None:
        super().__init__(folder, config)
        self._folder, self._config = folder, config

    def _read(self, model: Model) -> MtpWeights:
        if (folder := self._folder) is None or not (paths := _head_files(folder)):
            raise UnsupportedError(
                "the model's checkpoint, which may have an MTP head, was not found on disk"
            )
        with _tensors(folder, paths, model, HEAD.match) as tensors:
            return read_head(tensors, self._config, attention_of(model))

    def _drafter(self, weights: MtpWeights, model: Model, head: Matrix) -> Drafter:
        return MtpHead(weights, model, head)


@contextlib.contextmanager
def naming(name: str) -> Iterator[None]:
    """Says of an error which drafter it is about."""
    try:
        yield
    except Error as error:
        raise type(error)(f"cannot draft with {name}: {error}") from None


def dflash_config(name: str) -> Any:
    DFlashConfig(config := parse_config(read_config(name) | {"model_type": "qwen3"}))
    return config


class DFlashSource(Source[DFlashWeights]):
    def __init__(self, paths: Sequence[Path], config: Any) -> None:
        super().__init__(paths, config)
        self._paths, self._config = paths, DFlashConfig(config)

    @classmethod
    def named(cls, name: str) -> "DFlashSource":
        """From a folder or the hub. Only its config and its safetensors are fetched, and none of its code."""
        with naming(name):
            if Path(name).is_file():
                raise InputError("it is a single file; name a drafter's folder")
            config = dflash_config(name)  # first, since a refusal should not cost a download
            with library_errors("its weights"):
                if not (paths := fetch_weights(name)):
                    raise InputError("it has no model.safetensors, and no index of shards")
            return cls([path.absolute() for path in paths], config)

    def _read(self, model: Model) -> DFlashWeights:
        taps = self._config.taps(model)
        with _tensors(self._paths[0].parent, self._paths, model) as tensors:
            return read_dflash(tensors, self._config, taps)

    def _drafter(self, weights: DFlashWeights, model: Model, head: Matrix) -> Drafter:
        return DFlash(weights, model, head)
