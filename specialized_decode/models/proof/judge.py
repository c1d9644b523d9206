"""Judges a model's modules one by one: whether our step can stand in for one, and whether a graph can hold
it.
"""

import inspect
import re
from collections.abc import Hashable, Iterable, Iterator
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from ...errors import UnsupportedError
from ...ops.eligibility import Transparent
from .code import Proof, is_known, is_restored, is_training_only, prove
from .device_use import DeviceUse
from .source import described, identity_of
from .state import read_state
from .watch import Reads, Watch
from .wrappers import active_hooks

HOOKED = "it has a forward hook"
CHECKPOINTING = (
    "it is in training mode with gradient checkpointing, in which this transformers drops the "
    "cache; call eval()"
)
_ROOTS = ("forward", "__call__", "_call_impl", "__getattr__", "__getattribute__", "__getitem__", "__iter__")
_OF_EVERY_MODULE = {*vars(nn.Module())}
_FP32_HEAD = (
    "trl.trainer.grpo_trainer",
    "GRPOTrainer.__init__.<locals>._cast_lm_head_to_fp32.<locals>.cast_forward_to_fp32",
)
_PER_CALL = {
    "rope_deltas",
    "generate",
}  # transformers sets the first in each call, and its prefill alone reads it
# The files of torch whose layers treat each token by itself.
_TOKENWISE = re.compile(
    r"torch\.nn\.\w+\.(linear|activation|dropout|container|normalization|sparse|module|parametriz.*)"
)


def unproven(reason: str) -> str:
    return f"{reason}, which is not transformers' own code; undo that patch or override"


def unless_pure(reason: str) -> str:
    """A reason, with the remedy for code that a graph could hold."""
    return f"{reason.partition('; ')[0]}; if that code is pure, say so with pure=True"


def check_global_hooks(reads: Reads) -> None:
    tables = (nn.modules.module._global_forward_hooks, nn.modules.module._global_forward_pre_hooks)
    for table in tables:
        reads.members(table)
    if any(tables):
        raise UnsupportedError("a global forward hook is registered; remove it")


def check_torch_modes() -> None:
    """Checks that this thread is in no mode of torch's, which may change any operator and sees none of our
    kernels.
    """
    modes = [*torch.overrides._get_current_function_mode_stack(), *_get_current_dispatch_mode_stack()]
    active = [type(mode).__name__ for mode in modes if type(mode) not in (DeviceContext, DeviceUse)]
    if active:
        raise UnsupportedError(f"the torch mode {active[0]} is active; leave it")


def mixes_tokens(module: nn.Module) -> bool:
    """Whether a module may mix tokens: a convolution, a batch norm, or a layer that quantizes all its inputs
    by one measure.
    """
    if (found := identity_of(inspect.unwrap(type(module).forward), "torch")) and not _TOKENWISE.fullmatch(
        found[0]
    ):
        return True
    activations = getattr(module._parameters.get("weight"), "act_quant_kwargs", None)  # torchao's
    outliers = getattr(vars(module).get("state"), "threshold", 0)  # bitsandbytes' 8 bits
    return "PerTensor" in str(getattr(activations, "granularity", "")) or bool(outliers)


class Judge:
    """Checks modules, raising `UnsupportedError`. `watch` then covers all that the checks have read."""

    def __init__(self, *, pure: bool = False) -> None:
        """With `pure`, the user vouches for their own hooks and modules."""
        self.pure, self.reads = pure, Reads()
        self._proofs: dict[tuple[Any, ...], Proof] = {}
        self._modules: dict[nn.Module, None] = {}
        self._unwatched: set[tuple[int, object]] = set()

    def proof(self, kind: type, *roots: Any) -> Proof:
        if (key := (kind, *roots)) not in self._proofs:
            self._proofs[key] = prove(kind, *(roots or _ROOTS))
        return self._proofs[key]

    def prepare(self, kind: type) -> None:
        """Proves a library's class ahead of need, without watching it. Such a proof is kept."""
        if is_known(kind.__module__):
            prove(kind, *_ROOTS)

    def is_a(self, module: nn.Module, *classes: str) -> bool:
        """Whether the module's class runs the `forward` of one of these, with no autocast around it."""
        names = {code.co_qualname for code in self.proof(type(module)).forward}
        return any(f"{each}.forward" in names for each in classes) and not any(
            "autocast" in name for name in names
        )

    def check_stand_in(
        self, module: nn.Module, *classes: str, hooks_run: bool = False, wrapped: bool = False
    ) -> None:
        """Checks that the module computes what one of those classes of transformers or torch does.

        With `hooks_run` its hooks are the caller's concern, and with `wrapped` its own `forward` is.
        """
        self._check_code(module, wrapped)
        if classes and not self.is_a(module, *classes):
            raise UnsupportedError(f"it is a {type(module).__name__}, not a {classes[0]}")
        if hasattr(module, "parametrizations"):
            raise UnsupportedError("its weight is parametrized")
        if active_hooks(module) and not hooks_run:
            raise UnsupportedError(HOOKED)

    def check_known_code(self, module: nn.Module, *, wrapped: bool = False) -> None:
        """Checks that a call of this one module runs only known libraries' code, apart from its hooks."""
        is_fp32_head = identity_of(vars(module).get("forward"), "trl") == _FP32_HEAD
        self._check_code(module, wrapped or is_fp32_head)
        if vars(module).get("_compiled_call_impl") is not None and not wrapped:
            raise UnsupportedError("it is compiled")
        for registry in self.proof(type(module)).registries:
            self.chosen(module, registry)
        read = {*self.proof(type(module)).attributes, "_parameters", "_buffers"}
        for name, kind in read_state(module, Reads(), set()).items():
            if name in read:
                raise UnsupportedError(f"its {name} holds a {kind}")

    def drops_cache(self, module: nn.Module) -> bool:
        """Whether a layer ignores its cache in transformers' own step.

        Older releases let a layer that checkpoints in training mode ignore its cache, even without gradients.
        """
        own, reads = vars(module), self.reads
        if "is_grad_enabled" in self.proof(type(module)).attributes:
            return False
        is_layer = any(kind.__name__ == "GradientCheckpointingLayer" for kind in type(module).__mro__)
        return is_layer and bool(reads.entry(own, "gradient_checkpointing") and reads.entry(own, "training"))

    def chosen(self, module: nn.Module, registry: Any) -> str | None:
        """The name of the function that the module's config takes from a registry, if any.

        Raises `UnsupportedError` for one that is not proven.
        """
        role = "experts" if "Experts" in type(registry).__name__ else "attn"
        key = getattr(getattr(module, "config", None), f"_{role}_implementation", None)
        tables = (
            self.reads.entry(vars(registry), "_local_mapping"),
            self.reads.attribute(registry, "_global_mapping"),
        )
        found = [self.reads.entry(table, key) for table in tables]
        if (function := next((each for each in found if each is not None), None)) is None:
            return None
        setting = f'its {role}_implementation "{key}"'
        if not isinstance(function, FunctionType):
            raise UnsupportedError(f"{setting} is {described(function)}; choose one of transformers' own")
        if reason := (proof := self.proof(type(module), function)).reason:
            raise UnsupportedError(f"in {setting}, {reason}; choose one of transformers' own, unpatched")
        self._check_instance(module, proof, wrapped=True)
        return function.__name__

    def ignore(self, table: dict[str, Any], *names: str) -> None:
        """Leaves out of the watch some entries that the caller reads again at each call."""
        self._unwatched.update((id(table), name) for name in names)

    def watch(self) -> Watch:
        reads = self._with_proofs(self.reads)
        self._note_modules(self._modules, self._names_read(), reads)
        return Watch(reads)

    def watches_on(self, groups: Iterable[Iterable[nn.Module]]) -> Iterator[Watch]:
        """For each group, a watch on the attributes, tensors and hooks of its modules alone."""
        names = self._names_read()
        for modules in groups:
            self._note_modules(filter(self._modules.__contains__, modules), names, reads := Reads())
            reads.sizes.clear()  # a hook may keep what it likes on a module
            yield Watch(reads)

    def _names_read(self) -> set[str]:
        """The attribute names that any proven code reads, since one module's may read the attributes of
        another.
        """
        names = {name for proof in self._proofs.values() for name in proof.attributes | proof.methods}
        return {name for name in names - _OF_EVERY_MODULE - _PER_CALL if not is_training_only(name)} | {
            "config"
        }

    def _note_modules(self, modules: Iterable[nn.Module], names: set[str], reads: Reads) -> None:
        seen = set[int]()
        for module in modules:
            _note_structure(module, reads)
            _note_config(vars(module).get("config"), reads, seen)
            if (proof := self.proof(type(module))).reason is None:  # else it is called, and free to change
                self._note_values(
                    module, vars(module).keys() & names | proof.attributes & {"training"}, reads
                )

    def _note_values(self, module: nn.Module, names: set[str], reads: Reads) -> None:
        """Notes a module's attributes of those names, and all its parameters and buffers."""
        own = vars(module)
        places = [(own, name) for name in names]
        for table in ("_parameters", "_buffers"):
            if own[table] and (id(own), table) not in self._unwatched:
                places += [(own, table), *((own[table], name) for name in own[table])]
        for holder, name in places:
            if (id(holder), name) not in self._unwatched and isinstance(
                value := reads.entry(holder, name), Tensor
            ):
                reads.layout(value)

    def state(self, modules: Iterable[nn.Module]) -> Watch:
        """A watch on all that a graph of these modules freezes, but for their hooks."""
        reads, seen = self._with_proofs(self.reads), set[int]()
        for module in modules:
            reads.kind(module)
            read_state(module, reads, seen)
        return Watch(reads)

    def _with_proofs(self, others: Reads) -> Reads:
        reads = Reads()
        for each in (others, *(proof.reads for proof in self._proofs.values())):
            reads.update(each)
        return reads

    def _check_code(self, module: nn.Module, wrapped: bool) -> None:
        self._modules[module] = None
        if (proof := self.proof(kind := type(module))).reason is None:
            self._check_instance(module, proof, wrapped)
        elif is_known(kind.__module__):
            raise UnsupportedError(unproven(proof.reason))
        else:
            raise UnsupportedError(
                f"it is a {kind.__name__}, which has code of its own; use transformers' class"
            )

    def _check_instance(self, module: nn.Module, proof: Proof, wrapped: bool) -> None:
        own = vars(module)
        for name in own.keys() & proof.methods:
            if not (
                name == "forward" and (wrapped or isinstance(own[name], Transparent))
            ) and not is_restored(module, name):
                raise UnsupportedError(
                    f"its {name} has been replaced by {described(own[name])}; undo that patch"
                )
        for name in own.keys() & (proof.called - proof.methods):
            if (
                callable(value := own[name])
                and not isinstance(value, type)
                and not self._is_library_code(module, value)
            ):
                raise UnsupportedError(unproven(f"its {name} is {described(value)}"))
        for name, function in own.get("_kernel_funcs", {}).items():
            self.reads.entry(vars(function), "forward")
            if "forward" in vars(function) and not is_restored(function, "forward"):
                raise UnsupportedError(
                    f"its {name} is a kernel from the hub; load the model without use_kernels"
                )

    def _is_library_code(self, module: nn.Module, function: Any) -> bool:
        return isinstance(function, Hashable) and self.proof(type(module), function).reason is None


def _note_structure(module: nn.Module, reads: Reads) -> None:
    """Notes a module's class, its hooks, its children, and any method that the instance might
    come to shadow.
    """
    own = vars(module)
    reads.kind(module)
    reads.size(own)
    if "forward" in own:
        reads.entry(own, "forward")
    else:
        reads.collection(own, "forward")
    reads.collection(own, "_forward_hooks")
    reads.collection(own, "_forward_pre_hooks")
    if own["_modules"]:
        reads.collection(own, "_modules")


def _note_config(value: Any, reads: Reads, seen: set[int]) -> None:
    if id(value) not in seen and isinstance(
        members := vars(value) if hasattr(value, "to_dict") else value, dict | list
    ):
        seen.add(id(value))
        reads.members(members)
        for name, each in members.items() if isinstance(members, dict) else enumerate(members):
            if name != "quantization_config":  # no step reads it, and it may name every module
                _note_config(each, reads, seen)
