// The instructions of attention_prefill.cu: both of its products on wgmma, and the softmax's exponential.
//
// A *box* is the keys or the values of 64 tokens, as the copy engine leaves them: for each 64 columns, a
// panel of swizzled rows of 128 bytes.
#pragma once

#include <gemm/wgmma.cuh>

// In units of 16 bytes: the start, the step to the next panel and that to the next eight rows. Then the
// swizzle.
SD_INLINE u64 descriptor_of(const char* box) {
  return shared_address(box) / 16 % (1 << 14) | u64(512) << 16 | u64(64) << 32 | u64(1) << 62;
}

template <int kSums, int kCount>
SD_INLINE void fence_wgmma(float (&sums)[kSums], u32 (&a)[kCount][4]) {
  SD_UNROLL for (int i = 0; i < 4 * kCount; ++i) hold(a[i / 4][i % 4]);
  SD_UNROLL for (float& sum : sums) hold(sum);
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

// Starts scores[64 x 64] += queries keys^T.
template <int kCount>
SD_INLINE void start_scores(float (&scores)[32], u32 (&queries)[kCount][4], const char* keys) {
  const u64 descriptor = descriptor_of(keys);
  fence_wgmma(scores, queries);
  SD_UNROLL for (int i = 0; i < kCount; ++i)
      issue_wgmma<64>(scores, queries[i], descriptor + i / 4 * 512 + i % 4 * 2, true);
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// The last immediate says that b's rows run along N.
#define SD_VALUES_OF(N, types, inputs)                                                         \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #N "k16.f32." types " {" SD_NAMES_##N "}, " \
               inputs ", 1, 1, 1, 1;"                                                          \
               : SD_SUMS_##N(sums)                                                             \
               : "r"(weights[i][0]), "r"(weights[i][1]), "r"(weights[i][2]), "r"(weights[i][3]), "l"(b))
#define SD_VALUES(N, inputs)                                                        \
  if constexpr (2 * kSums == N && config::kFp16) SD_VALUES_OF(N, "f16.f16", inputs); \
  else if constexpr (2 * kSums == N) SD_VALUES_OF(N, "bf16.bf16", inputs)

// Starts sums[64 x 2 kSums] += weights values.
template <int kSums>
SD_INLINE void start_weighted_sum(float (&sums)[kSums], u32 (&weights)[4][4], const char* values) {
  static_assert(kSums == 32 || kSums == 64 || kSums == 128);
  const u64 descriptor = descriptor_of(values);
  fence_wgmma(sums, weights);
  SD_UNROLL for (int i = 0; i < 4; ++i) {
    const u64 b = descriptor + i * 128;
    SD_VALUES(64, "{%32,%33,%34,%35}, %36");
    SD_VALUES(128, "{%64,%65,%66,%67}, %68");
    SD_VALUES(256, "{%128,%129,%130,%131}, %132");
  }
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// One instruction, where exp2f has three more for the sake of subnormal results.
SD_INLINE float power_of_two(float exponent) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(exponent));
  return exponent;
}
