// INT4 weights in groups of kGroup columns. gemm/quantized.cuh says what a format provides.
//
// A code in the lowest bits of 128 (of 1024 in FP16) adds to that number. So a pair takes a shift, one
// logical operation and a difference. When kZeros, a word for each group and eight rows follows the scales'
// records.
#pragma once

#include <formats/scales.cuh>

template <typename Scale, int kGroup, bool kZeros, int kUnit>
struct Int4 {
  static constexpr int kGroups = kQuantizedK / kGroup;
  using Scales = ::Scales<kGroups * sizeof(Scale), kUnit, 1>;
  using Zeros = ::Scales<4 * kGroups, 4, 8>;
  static constexpr Kind kKind = Kind::kQuantized;
  static constexpr int kBits = 4, kStepsAFactor = kGroup / 32;
  static constexpr int kScaleBytes = Scales::kBytes + kZeros * Zeros::kBytes;
  static constexpr bool kInterleaved = kNibblesInterleaved;

  static SD_INLINE int chunk_of(int step, int lane) { return 4 * step + lane; }
  static SD_INLINE int swizzled(int chunk, int odd) { return chunk ^ 4 * odd; }

  template <int kTeam>
  struct ScaleLoader {
    typename Scales::template Loader<kTeam> scales;
    typename Zeros::template Loader<kTeam> zeros;

    template <typename RowOf>
    SD_INLINE void seek(RowOf row_of, int thread, int k) {
      scales.seek(row_of, &Matrix::scales, thread, ceil_div(k, kGroup) * sizeof(Scale));
      if (kZeros) zeros.seek(row_of, &Matrix::extra, thread, ceil_div(k, kGroup) * 4);
    }
    SD_INLINE void request(bool wanted, char* to, int thread, int index) const {
      scales.request(wanted, to, thread, index);
      if (kZeros) zeros.request(wanted, to + Scales::kBytes, thread, index);
    }
  };

  struct Eight {
    static constexpr u32 kBase = power_pair(kFp16 ? 10 : 7);
    u32 codes[kSteps], offsets[kGroups];  // the latter are -(kBase + the zero point)
    const Scale* scales;

    SD_INLINE void read(const char* panel, int index, int first, int lane) {
      const char* const rest = panel + Codes<kBits>::kBytes;
      load_matrices(codes, Codes<kBits>::at(panel, first, lane % 8, lane / 8));
      scales = Scales::template of_row<Scale>(rest, index, first, lane / 4);
      const u32* zeros = Zeros::template of_row<u32>(rest + Scales::kBytes, index, first, 0);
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
