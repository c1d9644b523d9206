// Number types and small helpers. No toolkit header is included: users need none, and a kernel compiles
// faster.
//
// Each .cu file is compiled behind a generated `namespace config`, which holds its shape and tactic as named
// constants. `Element` is the type of the activations: f16 if kFp16, and else bf16.
#pragma once

#include <common/ptx.cuh>

using namespace config;

struct bf16 {
  u16 bits;
  bf16() = default;
  SD_INLINE explicit bf16(float value) : bits(u16(pack_pair<false>(value, 0.f))) {}
  SD_INLINE explicit operator float() const { return __uint_as_float(u32(bits) << 16); }
};

struct f16 {
  u16 bits;
  f16() = default;
  SD_INLINE explicit f16(float value) : bits(u16(pack_pair<true>(value, 0.f))) {}
  SD_INLINE explicit operator float() const { return from_fp16(bits); }
};

SD_INLINE float of_pair(u32 pair, int index) {
  if (kFp16) return from_fp16(u16(pair >> 16 * index));
  return __uint_as_float(index ? pair & 0xffff0000u : pair << 16);
}

// The pair that holds 2 to the `exponent` twice.
SD_INLINE constexpr u32 power_pair(int exponent) {
  return 0x10001u * (kFp16 ? (exponent + 15) << 10 : (exponent + 127) << 7);
}

constexpr u32 kSigns = 0x80008000;  // of a pair

SD_INLINE u32 multiply_pair(u32 a, u32 b) { return fma_pair(a, b, kSigns); }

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

SD_INLINE void load_pairs(u32 (&pairs)[4], const char* from) {
  const auto all = load<4>(reinterpret_cast<const u32*>(from));
  SD_UNROLL for (int i = 0; i < 4; ++i) pairs[i] = all.at[i];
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
