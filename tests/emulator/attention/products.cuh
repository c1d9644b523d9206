// Stands in for csrc/attention/products.cuh.
#pragma once

#include <gemm/wgmma.cuh>

template <int kCount>
void start_scores(float (&scores)[32], u32 (&queries)[kCount][4], const char* keys) {
  for (int i = 0; i < kCount; i += 4)
    start_wgmma<64>(scores, reinterpret_cast<u32 (&)[4][4]>(queries[i]), keys + i / 4 * 8192);
}

template <int kSums>
void start_weighted_sum(float (&sums)[kSums], u32 (&weights)[4][4], const char* values) {
  emulator::misaligned |= uintptr_t(values) % 1024 != 0;
  for (int chunk = 0; chunk < kSums / 4; ++chunk) {
    const auto at = [&](int row) -> u32 {
      const char* const line = values + chunk / 8 * 8192 + row * 128;
      return reinterpret_cast<const u16*>(line + (chunk % 8 ^ row % 8) * 16)[emulator::lane() / 4];
    };
    const auto pair = [&](int row) { return at(row) | at(row + 1) << 16; };
    for (int i = 0, row = emulator::lane() % 4 * 2; i < 4; ++i, row += 16)
      mma(reinterpret_cast<float (&)[4]>(sums[4 * chunk]), weights[i], pair(row), pair(row + 8));
  }
}

inline float power_of_two(float exponent) { return exp2f(exponent); }
