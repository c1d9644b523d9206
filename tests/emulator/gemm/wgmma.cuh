// Stands in for csrc/gemm/wgmma.cuh.
#pragma once

#include <common/ptx.cuh>

template <int kN>
void start_wgmma(float (&sums)[kN / 2], u32 (&a)[4][4], const void* b) {
  emulator::misaligned |= uintptr_t(b) % 1024 != 0;
  for (int tile = 0; tile < kN / 8; ++tile) {
    const int row = 8 * tile + emulator::lane() / 4;
    const auto pair = [&](int chunk) {
      return static_cast<const u32*>(b)[row * 32 + (chunk ^ row % 8) * 4 + emulator::lane() % 4];
    };
    for (int i = 0; i < 4; ++i)
      mma(reinterpret_cast<float (&)[4]>(sums[4 * tile]), a[i], pair(2 * i), pair(2 * i + 1));
  }
}

inline void finish_wgmma(float*) {}
