"""Small transformers models with unequal sizes and no default weights, and what transformers answers for
them.
"""

import copy

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedTokenizerFast,
)

from .tensors import error

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
VOCABULARY = 499
IMAGE = 3  # the multimodal model's placeholder
GPU = {"device": "cuda", "dtype": torch.bfloat16}

_DENSE = {
    "vocab_size": VOCABULARY,
    "hidden_size": 120,
    "intermediate_size": 200,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "bos_token_id": None,
    "eos_token_id": None,
    "pad_token_id": 0,
}
_LLAMA3_ROPE = {
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
WHOLE_PANELS = {"hidden_size": 256, "intermediate_size": 384, "linear_value_head_dim": 64}  # for quantizing
CONFIGS = {
    "hybrid": _DENSE
    | {
        "model_type": "qwen3_5_text",
        "num_hidden_layers": 3,
        "layer_types": ["linear_attention", "full_attention", "linear_attention"],
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 6,
        "linear_key_head_dim": 32,
        "linear_value_head_dim": 48,
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 1e4,
            "partial_rotary_factor": 0.25,
            "mrope_section": [2, 1, 1],
        },
    },
    "qwen3": _DENSE
    | {
        "model_type": "qwen3",
        "tie_word_embeddings": True,
        "max_position_embeddings": 4096,
        "rope_parameters": {
            "rope_type": "yarn",
            "rope_theta": 1e4,
            "factor": 4.0,
            "original_max_position_embeddings": 1024,
        },
    },
    "llama": _DENSE
    | {
        "model_type": "llama",
        "attention_bias": True,
        "mlp_bias": True,
        "rope_parameters": {"rope_type": "llama3", "rope_theta": 1e4, **_LLAMA3_ROPE},
    },
}
_EXPERTS = {"num_experts": 7, "num_experts_per_tok": 3, "moe_intermediate_size": 40}
_HYBRID_EXPERTS = CONFIGS["hybrid"] | _EXPERTS | {"shared_expert_intermediate_size": 56}
CONFIGS |= {
    "experts": _HYBRID_EXPERTS | {"model_type": "qwen3_5_moe_text"},
    "next": _HYBRID_EXPERTS
    | {
        "model_type": "qwen3_next",
        "mlp_only_layers": [1],
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.25},
    },
    "qwen3_moe": _DENSE | _EXPERTS | {"model_type": "qwen3_moe", "norm_topk_prob": False},
    "qwen2": _DENSE
    | {"model_type": "qwen2", "use_sliding_window": True, "sliding_window": 19, "max_window_layers": 1},
    "mistral": _DENSE | {"model_type": "mistral", "sliding_window": 7},
}
_FEW = {"vocab_size": VOCABULARY, "bos_token_id": None, "eos_token_id": None, "pad_token_id": 0}
OTHERS = {  # families without a step of ours
    "gpt2": _FEW | {"model_type": "gpt2", "n_layer": 2, "n_embd": 96, "n_head": 3, "n_positions": 400},
    "gemma": _DENSE | {"model_type": "gemma"},
    "gemma2": _DENSE | {"model_type": "gemma2", "sliding_window": 6},
    "gemma3": _DENSE
    | {
        "model_type": "gemma3_text",
        "sliding_window": 6,
        "layer_types": ["sliding_attention", "full_attention"],
    },
    "phi": _DENSE | {"model_type": "phi", "hidden_size": 192},
    "phi3": _DENSE | {"model_type": "phi3", "hidden_size": 192, "sliding_window": 9},
}


def make_model(kind="hybrid", device="cpu", dtype=torch.float32, seed=0, **changes):
    text = {"multimodal": "hybrid", "multimodal experts": "experts"}.get(kind, kind)
    fields = copy.deepcopy((CONFIGS | OTHERS)[text]) | changes
    if kind != text:
        vision = {
            "depth": 1,
            "hidden_size": 32,
            "intermediate_size": 32,
            "num_heads": 2,
            "out_hidden_size": 120,
        }
        marks = {"image_token_id": IMAGE, "vision_start_token_id": 1, "vision_end_token_id": 2}
        model = AutoModelForImageTextToText.from_config(
            AutoConfig.for_model(
                fields["model_type"].removesuffix("_text"), text_config=fields, vision_config=vision, **marks
            ),
            dtype=dtype,
        )
    else:
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**fields), dtype=dtype)
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in model.named_parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        if name.endswith("A_log"):
            parameter.data.copy_(noise - 3)  # a long memory, so that a wrong state shows
        elif name.endswith(
            "mlp.gate.weight"
        ):  # sharp, so that the last choice, which rounding can change, counts little
            parameter.data.copy_(4 * noise * parameter.shape[-1] ** -0.5)
        elif parameter.dim() == 1:
            parameter.data.add_(0.2 * noise)
        else:
            parameter.data.copy_(noise * parameter.shape[-1] ** -0.5)
    return model.to(device).eval()


def word_tokenizer():
    """Its words are "w0.", "w1." and so on, and "abcdef" for the last, which transformers'
    stop strings need.
    """
    words = Tokenizer(
        models.WordLevel(
            {f"w{i}.": i for i in range(VOCABULARY - 1)} | {"abcdef": VOCABULARY - 1}, unk_token="w0."
        )
    )
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=words)


def random_tokens(count):
    return torch.randint(1, VOCABULARY, (count,)).tolist()


@torch.no_grad()
def forward(model, tokens):
    """transformers' logits at every position, without a cache. cuDNN's attention would plan anew for each
    length.
    """
    backends = [torch.nn.attention.SDPBackend.FLASH_ATTENTION, torch.nn.attention.SDPBackend.MATH]
    with torch.nn.attention.sdpa_kernel(backends), torch.backends.cudnn.flags(enabled=False):
        return model(input_ids=torch.tensor([tokens], device=model.device), use_cache=False).logits[0]


def separately(model, query, items, labels):
    """From a forward pass of each query + item: the labels' log-probabilities after it, and the item's own,
    summed.
    """
    after, sums = [], []
    for item in items:
        logs = forward(model, query + item).double().log_softmax(1)
        after.append(logs[-1, labels])
        sums.append(logs[range(len(query) - 1, len(logs) - 1), item].sum() if query else logs.new_zeros(()))
    return torch.stack(after), torch.stack(sums)


def assert_as_transformers(model, tokens, logits):
    """`logits` follow the last of `tokens`.

    In BF16 they must be about as close to FP32 as transformers' worst token is.
    """
    logits = logits.view(-1, logits.shape[-1])
    wide = copy.deepcopy(model).float()
    exact = forward(wide, tokens)
    worst = max(map(error, forward(model, tokens), exact))
    for first in (
        range(1, 9 - len(tokens)) if model.dtype == torch.bfloat16 else ()
    ):  # one token's error varies tenfold by chance
        worst = max(worst, error(forward(model, [first]), forward(wide, [first])))
    assert error(logits, exact[-len(logits) :]) <= max(1e-4, 1.5 * worst)
