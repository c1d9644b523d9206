// Stands in for csrc/gemm/wgmma.cuh.
#pragma once

#include <common/ptx.cuh>

template <int kN, int kCount>
void start_wgmma(float (&sums)[kN / 2], u32 (&a)[kCount][4], const void* start, bool adds = true) {
  const int offset = uintptr_t(start) % 1024;
  const void* const b = static_cast<const char*>(start) - offset;
  emulator::misaligned |= offset % 32 || offset + 32 * kCount > 128;
  if (!adds) memset(sums, 0, sizeof sums);
  for (int tile = 0; tile < kN / 8; ++tile) {
    const int row = 8 * tile + emulator::lane() / 4;
    const auto pair = [&](int chunk) {
      const int place = (offset / 16 + chunk) ^ row % 8;
      return static_cast<const u32*>(b)[row * 32 + place * 4 + emulator::lane() % 4];
    };
    for (int i = 0; i < kCount; ++i)
      mma(reinterpret_cast<float (&)[4]>(sums[4 * tile]), a[i], pair(2 * i), pair(2 * i + 1));
  }
}

inline void finish_wgmma(float*) {}
