"""A stand-in for CUDA graphs on a CPU, so that tests without a GPU see what a graph freezes.

Recording runs the Python once, notes each operator with its scalars and its tensors' memory, and takes every
write back. A replay runs those operators on that memory, and no Python. The references that stand for our
kernels count as one operator each, since a kernel may read what a capture must not. Reading a value back, or
a shape that depends on one, fails the recording.
"""

import dataclasses
import functools
import threading

import pytest
import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from specialized_decode.engine import graphs
from specialized_decode.reference import (
    attention_decode,
    attention_prefill,
    drafting,
    experts,
    gdn_buffered,
    gdn_decode,
    gdn_prefill,
    gdn_verify,
    tokens,
)

KERNELS = [
    (attention_decode, "attention_append"),
    (attention_decode, "attention_decode"),
    (attention_prefill, "attention_prefill"),
    (drafting, "accept"),
    (drafting, "remember"),
    (drafting, "spread"),
    (experts, "experts"),
    (gdn_buffered, "gdn_buffered"),
    (gdn_decode, "gdn_decode"),
    (gdn_prefill, "gdn_prefill"),
    (gdn_verify, "gdn_accept"),
    (gdn_verify, "gdn_verify"),
    (tokens, "advance_sampled"),
]
READS_BACK = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
INDEXING = (torch.ops.aten.index.Tensor,)  # its shape depends on values only with a mask
REAL_TOLIST = torch.Tensor.tolist


def frozen(value):
    """Each tensor as a new view of its present memory, which does not follow a later `.data = ...`."""
    if isinstance(value, torch.Tensor):
        return value.detach()
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return dataclasses.replace(
            value, **{field.name: frozen(getattr(value, field.name)) for field in dataclasses.fields(value)}
        )
    if isinstance(value, tuple | list):
        return getattr(value, "_make", type(value))(map(frozen, value))
    return {name: frozen(each) for name, each in value.items()} if isinstance(value, dict) else value


def tensors_in(value):
    return [leaf for leaf in pytree.tree_leaves(value) if isinstance(leaf, torch.Tensor)]


class Recording(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.nodes, self.made, self.overwritten, self.in_kernel = [], {}, {}, False
        self.thread = threading.get_ident()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if {*types} - {torch.Tensor}:  # a subclass takes the operator apart first
            return NotImplemented
        masks = any(each.dtype == torch.bool for each in tensors_in(args[1:]))
        if READS_BACK.intersection(operator.tags) and (operator not in INDEXING or masks):
            self.read_back(operator)
        named = dict(zip((each.name for each in operator._schema.arguments), args, strict=False)) | kwargs
        written = [
            each.name for each in operator._schema.arguments if each.alias_info and each.alias_info.is_write
        ]
        for tensor in tensors_in([named.get(name) for name in written]):
            if (storage := tensor.untyped_storage()).data_ptr() not in self.made | self.overwritten:
                self.overwritten[storage.data_ptr()] = storage, storage.clone()
        output = operator(*args, **kwargs)
        if not operator.is_view:
            self.note(operator, args, kwargs, None if written else output)
        return output

    def note(self, function, args, kwargs, output):
        given = {each.untyped_storage().data_ptr() for each in tensors_in((args, kwargs))}
        for tensor in tensors_in(output):
            if (address := tensor.untyped_storage().data_ptr()) not in given:
                self.made[address] = tensor.detach()
        if not self.in_kernel:
            self.nodes.append((function, frozen(args), frozen(kwargs), frozen(tensors_in(output))))

    def read_back(self, what):
        if not self.in_kernel and threading.get_ident() == self.thread:
            raise RuntimeError(f"{what} is not permitted while capturing")

    def as_one_node(self, kernel):
        @functools.wraps(kernel)
        def launch(*args, **kwargs):
            if self.in_kernel or threading.get_ident() != self.thread:
                return kernel(*args, **kwargs)
            self.in_kernel = True
            output = kernel(*args, **kwargs)
            if len(tensors_in(output)) == 1:
                output = output.clone()
            held = frozen((args, kwargs, tensors_in(output)))
            self.in_kernel = False
            self.nodes.append((kernel, *held))
            return output

        return launch


@dataclasses.dataclass
class Replayable:
    nodes: list
    graph_runner: "GraphRunner"

    def replay(self):
        self.graph_runner.counts["replays"] += 1
        with torch.inference_mode(), torch.autocast("cpu", enabled=False):
            for function, args, kwargs, outputs in self.nodes:
                for kept, fresh in zip(outputs, tensors_in(function(*args, **kwargs)), strict=False):
                    kept.copy_(fresh)


class GraphRunner:
    def __init__(self, counts):
        self.counts = counts

    def record(self, body, once=False):
        recording, generator = Recording(), torch.get_rng_state()
        with graphs.no_capture, pytest.MonkeyPatch.context() as patch:
            for module, name in KERNELS:
                patch.setattr(module, name, recording.as_one_node(getattr(module, name)))
            patch.setattr(
                torch.Tensor, "tolist", lambda tensor: recording.read_back("tolist") or REAL_TOLIST(tensor)
            )
            # transformers asks, and then reads no mask back.
            patch.setattr(
                torch.cuda.graphs,
                "_cuda_isCurrentStreamCapturing",
                lambda: threading.get_ident() == recording.thread,
            )
            try:
                with recording:
                    output = body()
            finally:
                for storage, before in recording.overwritten.values():
                    storage.copy_(before)
                torch.set_rng_state(generator)
        for tensor in tensors_in(output):  # nothing has run
            if tensor.is_floating_point() and tensor.untyped_storage().data_ptr() in recording.made:
                tensor.detach().fill_(torch.nan)
        self.counts["captures"] += 1
        return graphs.Graph(Replayable(recording.nodes, self), output, self)
