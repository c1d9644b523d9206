// What the two kernels of greedy choice share. A candidate is one integer that orders as torch.argmax does:
// by value with NaN on top, then the lower token first.
#pragma once

#include <common.cuh>

struct Params {
  const bf16* logits;
  u64* candidates;  // [rows, kParts]
  int *tokens, *positions;
  int* outbox;  // [outbox_depth, rows], in pinned host memory
  i64 logits_stride;
  int vocabulary, outbox_depth;
};

SD_INLINE u64 candidate(bf16 logit, int token) {
  const u32 magnitude = logit.bits & 0x7fff;
  const u32 rank = magnitude > 0x7f80 ? 0xffff : logit.bits >> 15 ? 0x8000 - magnitude : 0x8000 + magnitude;
  return u64(rank) << 32 | ~u32(token);
}

SD_INLINE int token_of(u64 candidate) { return int(~u32(candidate)); }
SD_INLINE u64 better(u64 a, u64 b) { return a > b ? a : b; }

SD_INLINE u64 best_in_warp(u64 best) {
  SD_UNROLL for (int bit = 1; bit < 32; bit *= 2) best = better(best, __shfl_xor_sync(~0u, best, bit));
  return best;
}
