"""What people do to a model, each of which changes its logits.

A change takes the model and a `monkeypatch`.
"""

import copy
import functools
import sys
import types

import torch
import torch.nn.functional as F
import transformers
from torch import nn
from transformers import cache_utils, masking_utils
from transformers.integrations import moe
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.cohere import modeling_cohere
from transformers.models.gemma.modeling_gemma import GemmaRMSNorm

DENSE, HYBRID, EXPERTS, OTHER = ("llama", "qwen3"), ("hybrid", "next"), ("experts", "qwen3_moe"), ("gemma",)
KNOWN = (*DENSE, *HYBRID, *EXPERTS)
CHANGES = {}


def change(*kinds, followed=False, process_wide=False, with_cache=False):
    """`followed` by our own step. One that shows only `with_cache` does not concern `score` and `Decoder`."""

    def register(function):
        function.kinds, function.followed, function.with_cache = (
            kinds or (*KNOWN, *OTHER),
            followed,
            with_cache,
        )
        function.process_wide = process_wide
        CHANGES[function.__name__] = function
        return function

    return register


def modeling(model):
    return sys.modules[type(model.model).__module__]


def first(model, name):
    return next(getattr(layer, name) for layer in model.model.layers if hasattr(layer, name))


def moe_block(model):
    return next(layer.mlp for layer in model.model.layers if hasattr(layer.mlp, "experts"))


def negate_in_place(model):
    model.model.norm.weight.data.neg_().sub_(2)  # the norm scales by 1 + weight


def negated(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        output = function(*args, **kwargs)
        return (-output[0], *output[1:]) if isinstance(output, tuple) else -output

    return wrapper


def keep_rows(linear, rows):
    for parameter in linear.parameters():
        parameter.data = parameter.data[:rows]  # the same address


@change()
def registered_attention(model, patch):
    patch.setitem(transformers.AttentionInterface._global_mapping, "negated", negated(sdpa_attention_forward))
    patch.setitem(transformers.AttentionMaskInterface._global_mapping, "negated", masking_utils.sdpa_mask)
    model.config._attn_implementation = "negated"


@change(process_wide=True)
def wrapped_sdpa_entry(model, patch):
    patch.setitem(ALL_ATTENTION_FUNCTIONS._local_mapping, "sdpa", negated(sdpa_attention_forward))


@change(process_wide=True)
def replaced_mask_function(model, patch):
    def window(*args, **kwargs):
        kwargs |= {
            "mask_function": masking_utils.sliding_window_causal_mask_function(2),
            "allow_is_causal_skip": False,
        }
        return masking_utils.sdpa_mask(*args, **kwargs)

    patch.setitem(transformers.AttentionMaskInterface._global_mapping, "sdpa", window)


@change(*KNOWN, process_wide=True)
def torchs_attention_replaced(model, patch):
    """The references call it too, so only a model that is not ours may see this."""
    original = F.scaled_dot_product_attention
    patch.setattr(F, "scaled_dot_product_attention", negated(original))


@change(*EXPERTS)
def registered_experts(model, patch):
    patch.setitem(moe.ExpertsInterface._global_mapping, "negated", negated(moe.batched_mm_experts_forward))
    model.config._experts_implementation = "negated"


@change(process_wide=True)
def attention_class_patched(model, patch):
    kind = type(first(model, "self_attn"))
    patch.setattr(kind, "forward", negated(kind.forward))


@change(process_wide=True)
def mlp_class_patched(model, patch):
    kind = type(first(model, "mlp"))
    patch.setattr(kind, "forward", negated(kind.forward))


@change(process_wide=True)
def layer_call_patched(model, patch):
    kind = type(model.model.layers[0])
    patch.setattr(kind, "__call__", negated(kind.__call__), raising=False)


@change(*HYBRID, *OTHER, process_wide=True)
def norm_helper_patched(model, patch):
    patch.setattr(type(model.model.norm), "_norm", lambda self, x: torch.tanh(x))


@change(*HYBRID)
def norm_helper_on_the_instance(model, patch):
    model.model.norm._norm = lambda x: -x / x.norm(dim=-1, keepdim=True) * 9


@change(process_wide=True)
def rotary_function_replaced(model, patch):
    patch.setattr(modeling(model), "apply_rotary_pos_emb", negated(modeling(model).apply_rotary_pos_emb))


@change(*DENSE, process_wide=True)
def another_familys_rotate_half(model, patch):
    patch.setattr(modeling(model), "rotate_half", modeling_cohere.rotate_half)


@change(process_wide=True)
def code_swapped_in_place(model, patch):
    patch.setattr(modeling(model).rotate_half, "__code__", (lambda x: 3 * x).__code__)


@change(*DENSE, process_wide=True)
def code_compiled_under_transformers_file_name(model, patch):
    home = modeling(model)
    code = compile("def rotate_half(x):\n    return -2 * x", home.__file__, "exec").co_consts
    patch.setattr(
        home,
        "rotate_half",
        types.FunctionType(next(each for each in code if hasattr(each, "co_name")), vars(home)),
    )


@change(*HYBRID, process_wide=True)
def delta_rule_replaced(model, patch):
    for name in ("torch_chunk_gated_delta_rule", "torch_recurrent_gated_delta_rule"):
        patch.setattr(modeling(model), name, negated(getattr(modeling(model), name)))


@change(*DENSE)
def norm_of_another_family(model, patch):
    norm = model.model.layers[0].input_layernorm
    norm.__class__, norm.eps = GemmaRMSNorm, 1e-6


@change()
def subclassed_linear(model, patch):
    class Doubled(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    first(model, "self_attn").v_proj.__class__ = Doubled


@change(*KNOWN)
def module_that_mixes_tokens(model, patch):
    class Centered(nn.Module):
        def forward(self, x):
            return x - x.mean(1, keepdim=True) + x.shape[1] ** -1

    model.model.layers[0].mlp = Centered()


@change(*KNOWN)
def weight_with_a_torch_function(model, patch):
    class Negating(nn.Parameter):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            with torch._C.DisableTorchFunctionSubclass():
                return (
                    -function(*args, **kwargs or {})
                    if function is F.linear
                    else function(*args, **kwargs or {})
                )

    first(model, "self_attn").o_proj.weight = Negating(first(model, "self_attn").o_proj.weight.data)


@change(*KNOWN, followed=True)
def parametrized_norm(model, patch):
    nn.utils.parametrize.register_parametrization(model.model.norm, "weight", nn.Hardtanh(-3, -2))


@change()
def forward_wrapped(model, patch):
    def forward(*args, **kwargs):
        output = inner(*args, **kwargs)
        output.logits = -output.logits
        return output

    inner = model.forward
    model.forward = functools.wraps(inner)(forward)


@change(followed=True)
def scaling(model, patch):
    first(model, "self_attn").scaling *= 6


@change()
def scaling_in_a_tensor(model, patch):
    model.config._attn_implementation = "eager"
    first(model, "self_attn").scaling = torch.tensor(1.5, device=model.device)


@change(followed=True)
def attention_scaling(model, patch):
    model.model.rotary_emb.attention_scaling = 3.0


@change(followed=True)
def epsilon(model, patch):
    norm = model.model.layers[1].input_layernorm
    setattr(norm, "eps" if hasattr(norm, "eps") else "variance_epsilon", 30.0)


@change(followed=True)
def frequencies_written_through_data(model, patch):
    model.model.rotary_emb.inv_freq.data.add_(1)


@change(*HYBRID)
def gated_norm_with_sigmoid(model, patch):
    first(model, "linear_attn").norm.activation = "sigmoid"


@change(*HYBRID)
def conv_with_tanh(model, patch):
    first(model, "linear_attn").activation = "tanh"


@change(*HYBRID, followed=True)
def conv_with_a_bias(model, patch):
    conv = first(model, "linear_attn").conv1d
    conv.bias = nn.Parameter(torch.linspace(-2, 2, len(conv.weight)).to(conv.weight))


@change(*DENSE, *OTHER, followed=True)
def another_activation(model, patch):
    first(model, "mlp").act_fn = nn.Tanh()


@change()
def attention_that_is_not_causal(model, patch):
    first(model, "self_attn").is_causal = False
    first(model, "self_attn").o_proj.weight.data.neg_()  # in a last layer, the last token would not show it


@change(*EXPERTS, followed=True)
def one_expert_a_token_more(model, patch):
    moe_block(model).gate.top_k = 7
    moe_block(model).gate.weight.data.mul_(0.1)


@change("experts", followed=True)
def setting_that_no_code_reads(model, patch):
    moe_block(model).gate.norm_topk_prob = False
    moe_block(model).gate.weight.data.zero_().add_(torch.arange(7.0, device=model.device)[:, None] * 0.01)


@change(followed=True)
def half_the_heads_pruned(model, patch):
    attention = first(model, "self_attn")
    for linear in (attention.q_proj, attention.k_proj, attention.v_proj):
        keep_rows(linear, len(linear.weight) // 2)
    weight = attention.o_proj.weight
    weight.data = weight.data[:, : weight.shape[1] // 2].contiguous()


@change(*DENSE, "hybrid", *OTHER, followed=True)
def mlp_pruned(model, patch):
    mlp = first(model, "mlp")
    keep_rows(mlp.gate_proj, 56), keep_rows(mlp.up_proj, 56)
    mlp.down_proj.weight.data = mlp.down_proj.weight.data[:, :56].contiguous()


@change(followed=True)
def first_and_last_layer_swapped(model, patch):
    layers = model.model.layers
    layers[0], layers[-1] = layers[-1], layers[0]


@change(*HYBRID)
def layers_of_two_kinds_swapped(model, patch):
    layers = model.model.layers
    layers[0], layers[1] = layers[1], layers[0]


@change()
def first_layer_removed(model, patch):
    model.config._attn_implementation = "eager"  # its mask then has one column, on which a GPU's SDPA faults
    del model.model.layers[0]


@change()
def last_layer_removed(model, patch):
    del model.model.layers[-1]


@change(*DENSE, *OTHER)
def layer_repeated_with_its_index(model, patch):
    model.model.layers[1] = copy.deepcopy(model.model.layers[0])


@change("llama", *OTHER, with_cache=True)
def leftover_sliding_window(model, patch):
    model.config.sliding_window = 4


@change(process_wide=True, with_cache=True)
def cache_layer_patched(model, patch):
    patch.setattr(cache_utils.DynamicLayer, "update", negated(cache_utils.DynamicLayer.update))


@change(*KNOWN)
def hook_on_the_last_token(model, patch):
    def steer(module, args, output):
        output = output.clone()
        output[:, -1] += 2 * output[:, -1].roll(1, -1)
        return output

    model.model.layers[0].register_forward_hook(steer)


@change(*KNOWN)
def hooks_that_set_a_scalar_and_put_it_back(model, patch):
    layer = next(layer for layer in model.model.layers if hasattr(layer, "self_attn"))
    usual = layer.self_attn.scaling
    layer.register_forward_pre_hook(lambda layer, args: setattr(layer.self_attn, "scaling", 8 * usual))
    layer.register_forward_hook(lambda layer, args, output: setattr(layer.self_attn, "scaling", usual))


@change()
def hook_on_a_mixer(model, patch):
    first(model, "self_attn").register_forward_hook(lambda module, args, output: (-output[0], *output[1:]))


@change()
def hook_in_a_new_table(model, patch):
    projection = first(model, "self_attn").o_proj
    projection._forward_hooks = type(projection._forward_hooks)()
    projection.register_forward_hook(lambda module, args, output: -output)
