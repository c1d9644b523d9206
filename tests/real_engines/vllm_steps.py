"""Decode steps on vLLM's own models, caches and metadata, as far as a CPU takes them.

The models are those that it builds on NVIDIA GPUs, in FP32, with its Triton kernels in the interpreter.
"""

import importlib.util
import math
from types import SimpleNamespace
from unittest import mock

import torch
import triton.language as tl
from safetensors.torch import load_file
from vllm.config import CUDAGraphMode, set_current_vllm_config
from vllm.engine.arg_utils import EngineArgs
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.attention import attention
from vllm.model_executor.layers.fused_moe import unquantized_fused_moe_method as experts_method
from vllm.model_executor.layers.fused_moe.oracle.unquantized import UnquantizedMoeBackend
from vllm.model_executor.layers.fused_moe.router import router_factory
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
from vllm.model_executor.layers.linear import UnquantizedLinearMethod
from vllm.model_executor.layers.mamba.gdn import qwen_gdn_linear_attn as gdn_layer
from vllm.model_executor.layers.mamba.ops import causal_conv1d
from vllm.model_executor.layers.utils import cuda_unquantized_gemm
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.models.qwen3_5.common import fused_gdn_gated_norm
from vllm.models.qwen3_5.nvidia import model as qwen3_5
from vllm.models.qwen3_5.nvidia.mtp import Qwen3_5MTP
from vllm.platforms import current_platform
from vllm.third_party.flash_linear_attention.ops import fused_recurrent
from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.attention.backends.gdn_attn import GDNAttentionMetadata
from vllm.v1.attention.backends.triton_attn import TritonAttentionBackend, TritonAttentionMetadataBuilder
from vllm.v1.kv_cache_interface import MambaSpec
from vllm.v1.worker.gpu.cudagraph_utils import BatchExecutionDescriptor
from vllm.v1.worker.gpu.model_runner import GPUModelRunner
from vllm.v1.worker.gpu.model_states.mamba_hybrid import MambaHybridModelState
from vllm.v1.worker.gpu.spec_decode.mtp.speculator import MTPSpeculator
from vllm.v1.worker.utils import AttentionGroup

from specialized_decode.integrations.vllm import depths, plugin

from ..tensors import NAN
from .standing_in import randomize

BLOCK, BLOCKS_EACH, REQUESTS = 16, 6, 3


def use_triton_gdn(patch):
    """On a CPU, vLLM swaps its Triton kernels for others, and the interpreter cannot call its `exp`."""
    spec = importlib.util.spec_from_file_location("conv_for_a_gpu", causal_conv1d.__file__)
    with mock.patch.object(type(current_platform), "is_cpu", lambda self: False):
        spec.loader.exec_module(conv := importlib.util.module_from_spec(spec))
    patch.setattr(gdn_layer, "causal_conv1d_update", conv.causal_conv1d_update)
    patch.setattr(fused_recurrent, "exp", lambda x: tl.exp(x))


def as_on_a_gpu(patch):
    use_triton_gdn(patch)
    patch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    patch.setattr(qwen3_5, "gemma_add_rms_norm", plain_norm)
    patch.setattr(fused_gdn_gated_norm, "calc_rows_per_block", lambda *_: 1)
    patch.setattr(attention, "get_attn_backend", lambda *_, **__: TritonAttentionBackend)
    patch.setattr(
        experts_method, "select_unquantized_moe_backend", lambda **_: (UnquantizedMoeBackend.TRITON, None)
    )
    patch.setattr(router_factory, "current_platform", mock.Mock(**{"is_cpu.return_value": False}))
    patch.setattr(MoERunner, "_select_forward", lambda runner: None)
    patch.setattr(MoERunner, "__call__", plain_experts)


def plain_norm(x, residual, weight, eps):
    """vLLM's own takes no FP32."""
    summed = x if residual is None else residual.add_(x)
    return torch.nn.functional.rms_norm(summed, weight.shape, 1 + weight, eps)


def plain_experts(runner, hidden_states, router_logits):
    """vLLM's own need its compiled kernels."""
    experts, x = runner.routed_experts, hidden_states
    shares, chosen = runner.gate(x)[0].softmax(-1).topk(experts.top_k)
    shares = shares / shares.sum(-1, keepdim=True) if experts.renormalize else shares
    gate_up = getattr(experts, "as_loaded", experts.w13_weight)
    gate, up = torch.einsum("tkoi,ti->tko", gate_up[chosen], x).chunk(2, -1)
    out = torch.einsum(
        "tkoi,tki,tk->to", experts.w2_weight[chosen], torch.nn.functional.silu(gate) * up, shares
    )
    return out if runner._shared_experts is None else out + runner._shared_experts._layer(x)


def config_of(folder, dtype="float32", **options):
    config = EngineArgs(
        model=str(folder), skip_tokenizer_init=True, max_model_len=64, dtype=dtype, **options
    ).create_engine_config()
    config.compilation_config.cudagraph_mode = CUDAGraphMode.FULL_AND_PIECEWISE
    config.compilation_config.cudagraph_capture_sizes = [1, 2, 4]
    config.compilation_config.decode_cudagraph_capture_request_sizes = [1, 2, 4]
    config.compilation_config.custom_ops = ["none"]
    return config


def loaded(config, folder):
    kind = getattr(qwen3_5, config.model_config.architectures[0], None)
    with set_current_vllm_config(config):
        model = initialize_model(config, model_class=kind)
    model.load_weights(load_file(folder / "model.safetensors").items())
    return with_gpu_paths(model)


def random_head(config):
    with set_current_vllm_config(config):
        return with_gpu_paths(randomize(Qwen3_5MTP(vllm_config=config, prefix="draft")))


def with_gpu_paths(model):
    for module in model.modules():
        if isinstance(getattr(module, "quant_method", None), UnquantizedLinearMethod):
            module.quant_method._gemm_impl = cuda_unquantized_gemm
        if isinstance(module, gdn_layer.QwenGatedDeltaNetAttention):
            module._forward_method = module.forward_cuda
        vars(module).update({"do_not_compile": True} if "do_not_compile" in vars(module) else {})
    return model


def runner_for(config, names, drafts):
    """The buffers that vLLM's model runner fills for each step. Each layer is a cache group of its own."""
    spec, rows = MambaSpec(block_size=BLOCK, shapes=(), dtypes=()), 80
    tables = torch.zeros(len(names), rows, BLOCKS_EACH, dtype=torch.int32)
    state, speculator = object.__new__(MambaHybridModelState), object.__new__(MTPSpeculator)
    state.num_accepted_tokens_gpu = torch.ones(rows, dtype=torch.int32)
    speculator.draft_attn_layer_names = {name for name in names if name.startswith("draft")}
    speculator.prefill_cudagraph_manager = None
    return SimpleNamespace(
        vllm_config=SimpleNamespace(**vars(config) | {"speculative_config": drafts or None}),
        decode_query_len=1 + drafts,
        model_state=state,
        **{name: getattr(GPUModelRunner, name) for name in ("execute_model", "sample_tokens", "sample")},
        speculator=speculator if drafts else None,
        cudagraph_manager=None,
        input_buffers=SimpleNamespace(seq_lens=torch.zeros(rows, dtype=torch.int32)),
        block_tables=SimpleNamespace(input_block_tables=tables),
        attn_groups=[[AttentionGroup(None, [name], spec, index)] for index, name in enumerate(names)],
    )


def builds_metadata(engine, mode, size, width=1, requests=(0,), logits=None):
    """The model state is nearly empty, so vLLM's own code fails at once."""
    batch = SimpleNamespace(
        num_tokens_after_padding=size,
        num_reqs_after_padding=size // width,
        num_reqs=len(requests),
        num_tokens=len(requests) * width,
        logits_indices=range(logits or len(requests) * width),
        idx_mapping=torch.tensor(requests),
    )
    try:
        return bool(engine.runner.model_state.prepare_attn(batch, mode, (), None, [], None))
    except AttributeError:
        return True


class Engine:
    """Three requests, each with blocks and state slots of its own, which are not in order."""

    def __init__(self, config, model, drafts=0, draft=None):
        self.config, self.model, self.drafts = config, model, drafts
        self.layers = config.compilation_config.static_forward_context
        self.tables, self.lengths = {}, [0] * REQUESTS
        blocks = 1 + REQUESTS * BLOCKS_EACH
        for name, layer in self.layers.items():
            self.tables[name] = 1 + torch.randperm(blocks - 1, dtype=torch.int32).view(REQUESTS, -1)
            if isinstance(layer, attention.Attention):
                size = blocks, BLOCK, layer.num_kv_heads, 2 * layer.head_size
                layer.kv_cache = torch.zeros(size).transpose(1, 2)
            elif isinstance(layer, gdn_layer.QwenGatedDeltaNetAttention):
                layer.num_spec = drafts
                page = torch.zeros(blocks, 1, 1, 64 + sum(map(math.prod, layer.get_state_shape())))
                page[0] = NAN
                layer.bind_kv_cache(page.view(torch.int8))
        names = [name for name, layer in self.layers.items() if hasattr(layer, "kv_cache")]
        self.runner, self._groups = runner_for(config, names, drafts), names
        self.runner.model_state.model = model
        self.accepted = self.runner.model_state.num_accepted_tokens_gpu
        worker = SimpleNamespace(
            vllm_config=config,
            device=torch.device("cpu"),
            model_runner=self.runner,
            get_model=lambda: model,
            get_draft_model=lambda: draft,
        )
        self.depths = depths.Depths(worker, lambda models: plugin._survey(worker, models), lambda: None)
        self.draft = draft

    def step(self, tokens, *, ours, padding=0, drafting=False, stale=False, capture=None, **given):
        """`tokens` has each request's. Gives the output, and what `Capture` has noted of the step.

        With `stale`, the GDN layers' metadata is that of a step without requests.
        """
        requests, (width,) = [*tokens], {len(each) for each in tokens.values()}
        rows = (len(requests) + padding) * width
        cached = torch.tensor([[self.lengths[each] + i for i in range(width)] for each in requests])
        inputs = {
            "input_ids": padded(torch.tensor([*tokens.values()], dtype=torch.int32).flatten(), rows, 0),
            "positions": padded(cached.flatten(), rows, 0),
            "intermediate_tensors": None,
        }
        self._places = places = {}
        metadata = {name: self._metadata(name, requests, cached, padding) for name in self._groups}
        builds_metadata(self, CUDAGraphMode.FULL, rows, width, requests)
        for each in metadata.values():
            if stale and isinstance(each, GDNAttentionMetadata) and self.drafts:
                each.spec_state_indices_tensor.zero_()
                each.num_accepted_tokens.fill_(1)
            elif stale and isinstance(each, GDNAttentionMetadata):
                each.non_spec_state_indices_tensor.zero_()
        capture = capture or depths.Capture("a test", is_target=not drafting)
        desc = BatchExecutionDescriptor(CUDAGraphMode.FULL, rows, rows // width, uniform_token_count=width)
        model = self.draft if drafting else self.model
        run = self.depths.running(capture, desc)(model) if ours else model
        with (
            set_current_vllm_config(self.config),
            set_forward_context(metadata, self.config, slot_mapping=places),
        ):
            output = run(**inputs | given)
        for each in requests:
            self.lengths[each] += width
        return output, capture

    def accept(self, request, count):
        """Of the latest verify step's tokens."""
        self.lengths[request] -= 1 + self.drafts - count
        self.accepted[request] = count

    def _metadata(self, name, requests, cached, padding):
        layer, (live, width), count = self.layers[name], cached.shape, len(requests) + padding
        table, rows = padded(self.tables[name][requests], count, 0), count * width
        starts = (torch.arange(count + 1).clamp(max=live) * width).int()
        lengths = self.runner.input_buffers.seq_lens[:count].copy_(padded(cached[:, -1] + 1, count, 0))
        gathered = self.runner.block_tables.input_block_tables[self._groups.index(name), :count]
        if isinstance(layer, attention.Attention):
            places = table[:live].gather(1, cached // BLOCK) * BLOCK + cached % BLOCK
            self._places[name] = padded(places.flatten(), rows, -1)
            common = CommonAttentionMetadata(
                starts, starts, lengths, count, rows, width, 64, gathered.copy_(table), self._places[name]
            )
            spec = SimpleNamespace(
                block_size=BLOCK, num_kv_heads=layer.num_kv_heads, head_size=layer.head_size
            )
            return TritonAttentionMetadataBuilder(spec, [name], self.config, table.device).build(0, common)
        # With prefix caching, the states begin at the block of the latest token.
        first = padded(cached[:, -1:], count, 0) // BLOCK * self.config.cache_config.enable_prefix_caching
        gathered.zero_().scatter_(1, first + torch.arange(width), table[:, :width])
        if not self.drafts:
            slots = table[:, 0].clone()
            return GDNAttentionMetadata(0, 0, count, rows, 0, 0, rows, non_spec_state_indices_tensor=slots)
        return GDNAttentionMetadata(
            *(0, 0, 0, 0, count, rows, rows),
            spec_query_start_loc=starts,
            spec_state_indices_tensor=table[:, :width].contiguous(),
            spec_sequence_masks=torch.arange(count) < live,
            num_accepted_tokens=padded(self.accepted[requests], count, 1),
        )


def padded(tensor, length, value):
    return torch.cat([tensor, tensor.new_full((length - len(tensor), *tensor.shape[1:]), value)])
