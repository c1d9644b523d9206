// INT4 weights in groups of kGroup columns. gemm/quantized.cuh says what a format provides.
//
// A code in the lowest bits of 128 (of 1024 in FP16) adds to that number. So a pair takes a shift, one logical
// operation and a difference. When kZeros, a word for each group and eight rows follows the scales' records.
#pragma once

#include <formats/scales.cuh>

template <typename Scale, int kGroup, bool kZeros, bool kInWords>
struct Int4 {
  static constexpr int kGroups = kQuantizedK / kGroup, kZeroWords = kZeros * kRows / 8 * kGroups;
  using Scales = ::Scales<kGroups * sizeof(Scale), kInWords>;
  static constexpr Kind kKind = Kind::kQuantized;
  static constexpr int kBits = 4, kScaleBytes = Scales::kBytes + 4 * kZeroWords, kStepsAFactor = kGroup / 32;
  static constexpr bool kInterleaved = kNibblesInterleaved;

  static SD_INLINE int chunk_of(int step, int lane) { return 4 * step + lane; }

  template <int kTeam>
  struct ScaleLoader {
    static_assert(kZeroWords <= kTeam);
    typename Scales::template Loader<kTeam> scales;
    const char* zeros;
    int groups_left;  // from the thread's on

    template <typename RowOf>
    SD_INLINE void seek(RowOf row_of, int thread, int k) {
      const int groups = ceil_div(k, kGroup);
      scales.template seek<1>(row_of, thread, groups * sizeof(Scale));
      if (kZeros) {
        const MatrixRow row = row_of(lesser(thread / kGroups * 8, kRows - 8));
        zeros = row.matrix.extra + 4 * (i64(row.index / 8) * groups + thread % kGroups);
        groups_left = groups - thread % kGroups;
      }
    }
    SD_INLINE void request(bool wanted, char* to, int thread, int index) const {
      scales.request(wanted, to, thread, index);
      if (kZeros)
        copy_word_async_if(wanted & (thread < kZeroWords), to + Scales::kBytes + 4 * thread,
                           zeros + u32(4 * kGroups * index), kGroups * index < groups_left ? 4 : 0);
    }
  };

  struct Eight {
    static constexpr u32 kBase = power_pair(kFp16 ? 10 : 7);
    u32 codes[kSteps], offsets[kGroups];  // the latter are -(kBase + the zero point)
    const Scale* scales;

    SD_INLINE void read(const char* panel, int index, int first, int lane) {
      const char* const rest = panel + Codes<kBits>::kBytes;
      load_matrices(codes, Codes<kBits>::at(panel, first, lane % 8, lane / 8));
      scales = Scales::template of_row<Scale>(rest, index, first + lane / 4);
      const u32* zeros = reinterpret_cast<const u32*>(rest + Scales::kBytes) + first / 8 * kGroups;
      SD_UNROLL for (int i = 0; i < kGroups; ++i)
        offsets[i] = (kZeros ? zeros[i] >> (lane & 28) & 15 : 8) * 0x10001 + (kBase | 0x80008000);
    }
    SD_INLINE void expand(u32 (&w)[4], int step) const {
      SD_UNROLL for (int j = 0; j < 4; ++j)
        w[j] = fma_pair(and_or(nibble_pair(codes[step], j), 0x000f000f, kBase), power_pair(0),
                        offsets[step / kStepsAFactor]);
    }
    SD_INLINE float factor(int group) const { return float(scales[group]); }
  };
};
