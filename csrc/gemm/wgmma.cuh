// Warpgroup MMA, from CUTLASS. This is the only file that needs a header from outside csrc.
//
// Only the basic instructions are included. NVRTC parses one program at a time, and CuTe's layouts and its
// extended shapes would cost each kernel seconds.
#pragma once

#include <cute/arch/mma_sm90_gmma.hpp>
#include <common/ptx.cuh>

template <int kN, bool kFp16 = config::kFp16>
struct Wgmma;

constexpr auto kAlongK = cute::SM90::GMMA::Major::K;
#define SD_WGMMA_OF(N, kFp16, Types) \
  template <>                        \
  struct Wgmma<N, kFp16> : cute::SM90::GMMA::MMA_64x##N##x16_F32##Types##_RS<kAlongK, kAlongK> {};
#define SD_WGMMA(N) SD_WGMMA_OF(N, false, BF16BF16) SD_WGMMA_OF(N, true, F16F16)
SD_WGMMA(8) SD_WGMMA(16) SD_WGMMA(32) SD_WGMMA(64) SD_WGMMA(96) SD_WGMMA(128) SD_WGMMA(192) SD_WGMMA(256)

// Covers the columns from kFirst on with the widest instructions. One takes each of its sums as an argument.
template <int kFirst, int kCount, typename... Listed>
SD_INLINE void issue_wgmma(const u32 (&a)[4], u64 b, bool adds, float (&sums)[kCount], Listed&... listed) {
  constexpr int kLeft = 2 * kCount - kFirst, kNext = kFirst / 2 + sizeof...(listed);
  constexpr int kN = kLeft >= 128 ? kLeft / 64 * 64 : kLeft >= 32 ? kLeft / 32 * 32 : kLeft >= 16 ? 16 : 8;
  if constexpr (2 * sizeof...(listed) < kN) {
    issue_wgmma<kFirst>(a, b, adds, sums, listed..., sums[kNext], sums[kNext + 1], sums[kNext + 2],
                        sums[kNext + 3]);
  } else {
    Wgmma<kN>::fma(a[0], a[1], a[2], a[3], b + kFirst * 128 / 16, listed...,
                   cute::SM90::GMMA::ScaleOut(adds));
    if constexpr (kN < kLeft) issue_wgmma<kFirst + kN>(a, b, adds, sums);
  }
}

// Starts sums[64 x kN] += a[64 x 16 kCount] b[kN x 16 kCount]^T, or = unless it `adds`. `a` is a warp's MMA
// fragments. `b` is swizzled rows of 128 bytes from a multiple of 1024 on, plus the first column's offset.
template <int kN, int kCount>
SD_INLINE void start_wgmma(float (&sums)[kN / 2], u32 (&a)[kCount][4], const void* b, bool adds = true) {
  // In units of 16 bytes: the start, the step along K and the step to the next eight rows. Then the 128-byte
  // swizzle.
  const u64 descriptor =
      shared_address(b) / 16 % (1 << 14) | u64(1) << 16 | u64(1024 / 16) << 32 | u64(1) << 62;
  SD_UNROLL for (auto& fragment : a)
    SD_UNROLL for (u32& pair : fragment) cute::warpgroup_fence_operand(pair);
  SD_UNROLL for (float& sum : sums) cute::warpgroup_fence_operand(sum);
  cute::warpgroup_arrive();
  SD_UNROLL for (int i = 0; i < kCount; ++i) issue_wgmma<0>(a[i], descriptor + 2 * i, adds || i > 0, sums);
  cute::warpgroup_commit_batch();
}

template <int kCount>
SD_INLINE void finish_wgmma(float (&sums)[kCount]) {
  cute::warpgroup_wait<0>();
  SD_UNROLL for (float& sum : sums) cute::warpgroup_fence_operand(sum);
}
