"""The two ends of a planned step: csrc/embed.cu, and csrc/greedy_scan.cu with csrc/greedy_feed.cu."""

import ctypes

import torch
from torch import Tensor

from .. import jit
from ._launching import address, ceil_div, describe, fields, is_aligned

_THREADS = 256


class _EmbedParams(ctypes.Structure):
    _fields_ = (*fields(ctypes.c_void_p, "tokens table out"), *fields(ctypes.c_int, "hidden"))


class _GreedyParams(ctypes.Structure):
    _fields_ = (
        *fields(ctypes.c_void_p, "logits candidates tokens positions outbox"),
        *fields(ctypes.c_int64, "logits_stride"),
        *fields(ctypes.c_int, "vocabulary outbox_depth"),
    )


EMBED = describe("embed", _EmbedParams, threads=_THREADS)


def greedy_kernels(parts: int, width: int) -> tuple[jit.Kernel, jit.Kernel]:
    scan = describe("greedy_scan", _GreedyParams, threads=_THREADS, shared_bytes=_THREADS // 4, kParts=parts, kWidth=width)
    return scan, describe("greedy_feed", _GreedyParams, threads=32, kParts=parts)


def embed(tokens: Tensor, table: Tensor) -> Tensor:
    out = table.new_empty(len(tokens), table.shape[1])
    params = _EmbedParams(address(tokens), address(table), address(out), table.shape[1])
    jit.launch(EMBED, params, (len(tokens),), table.device, overlap=False)
    return out


def feed_greedy(logits: Tensor, tokens: Tensor, positions: Tensor, outbox: Tensor) -> None:
    """Each row's argmax goes to `tokens` and to `outbox[position % len(outbox), row]`; then `positions` move on."""
    rows, vocabulary = logits.shape
    width = 8 if vocabulary % 8 == 0 and is_aligned(logits, 8) else 1
    parts = min(32, ceil_div(vocabulary, _THREADS * width))
    candidates = logits.new_empty(rows, parts, dtype=torch.int64)
    pointers = map(address, (logits, candidates, tokens, positions, outbox))
    params = _GreedyParams(*pointers, logits.stride(0), vocabulary, len(outbox))
    scan, feed = greedy_kernels(parts, width)
    jit.launch(scan, params, (parts, rows), logits.device)
    jit.launch(feed, params, (rows,), logits.device)
