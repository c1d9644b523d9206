// Number types and small helpers. No toolkit header is included: users need none, and a kernel compiles
// faster.
//
// Each .cu file is compiled behind a generated `namespace config`, which holds its shape and tactic as named
// constants.
#pragma once

#include <common/ptx.cuh>

using namespace config;

struct bf16 {
  u16 bits;
  bf16() = default;
  SD_INLINE explicit bf16(float value) : bits(u16(pack_bf16(value, 0.f))) {}
  SD_INLINE explicit operator float() const { return __uint_as_float(u32(bits) << 16); }
};

// kCount neighbours that move in one access.
template <typename T, int kCount>
struct alignas(sizeof(T) * kCount) Vector {
  T at[kCount];
};

template <int kCount, typename T>
SD_INLINE Vector<T, kCount> load(const T* from) {
  return *reinterpret_cast<const Vector<T, kCount>*>(from);
}

template <int kCount, typename T>
SD_INLINE void store(T* to, const Vector<T, kCount>& value) {
  *reinterpret_cast<Vector<T, kCount>*>(to) = value;
}

SD_INLINE constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }
SD_INLINE constexpr int lesser(int a, int b) { return a < b ? a : b; }
SD_INLINE float negative_infinity() { return __uint_as_float(0xff800000u); }
SD_INLINE float sigmoid(float x) { return __fdividef(1.f, 1.f + __expf(-x)); }
SD_INLINE float silu(float x) { return x * sigmoid(x); }

// Butterfly reductions over the lanes that differ in the bits kFirst, 2 kFirst, ... below kEnd.
template <int kFirst = 1, int kEnd = 32>
SD_INLINE float lane_sum(float value) {
  SD_UNROLL for (int bit = kFirst; bit < kEnd; bit *= 2) value += __shfl_xor_sync(~0u, value, bit);
  return value;
}

template <int kFirst = 1, int kEnd = 32>
SD_INLINE float lane_max(float value) {
  SD_UNROLL for (int bit = kFirst; bit < kEnd; bit *= 2) value =
      fmaxf(value, __shfl_xor_sync(~0u, value, bit));
  return value;
}
