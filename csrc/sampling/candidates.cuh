// Candidates for the greedy choice. One is an integer that orders as torch.argmax does: by value with NaN on
// top, then the lower token first. Zero is below them all.
#pragma once

#include <common/common.cuh>

constexpr int kCandidates = 32;  // for each row
constexpr u32 kInfinity = kFp16 ? 0x7c00 : 0x7f80;

SD_INLINE u64 candidate(Element logit, int token) {
  const u32 magnitude = logit.bits & 0x7fff;
  const u32 rank =
      magnitude > kInfinity ? 0xffff : logit.bits >> 15 ? 0x8000 - magnitude : 0x8000 + magnitude;
  return u64(rank) << 32 | ~u32(token);
}

SD_INLINE int token_of(u64 candidate) { return int(~u32(candidate)); }
SD_INLINE u64 better(u64 a, u64 b) { return a > b ? a : b; }

// Raises one of a row's candidates. The whole warp calls it, and a lane keeps quiet if it sees a better one
// for its row.
// A maximum does not depend on the order of the atomics.
SD_INLINE void partial_argmax(u64* candidates, int row, u64 mine) {
  u64 best = mine;
  SD_UNROLL for (int bit = 1; bit < 32; bit *= 2) {
    const u64 other = __shfl_xor_sync(~0u, best, bit);
    if (__shfl_xor_sync(~0u, row, bit) == row) best = better(best, other);
  }
  if (mine && mine == best) atomicMax(candidates + row * kCandidates + blockIdx.x % kCandidates, mine);
}
