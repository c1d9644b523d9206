"""A small Qwen3.5 whose tokens are bytes, with the published chat templates that TRL ships."""

import importlib.util
from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast
from transformers.convert_slow_tokenizer import bytes_to_unicode

from .models import make_model

MARKERS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
END_OF_TURN = 257


def template(name="qwen3_5_think"):
    return (Path(importlib.util.find_spec("trl").origin).parent / f"chat_templates/{name}.jinja").read_text()


def byte_tokenizer(name="qwen3_5_think"):
    """A byte's token is its value."""
    backend = Tokenizer(models.BPE({symbol: byte for byte, symbol in bytes_to_unicode().items()}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(["<|im_start|>", "<|im_end|>"])
    backend.add_tokens(MARKERS)
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<|im_end|>", chat_template=template(name)
    )


def save_chat_model(folder, dtype=torch.float32):
    """Left to itself, it writes printable ASCII for ever."""
    model = make_model(dtype=dtype, tie_word_embeddings=False, max_position_embeddings=4096)
    head = model.lm_head.weight.data
    head[:32], head[127:] = 0, 0
    head *= 3
    model.save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return folder
