// INT4 weights in groups of kGroup columns. gemm/expanding.cuh says what a format provides.
//
// An element's lowest eight bits are a whole number of its least subnormals. So a pair takes a mask and one
// FMA, which gives (code - zero point) / 2^kShort, and four pairs share a shift. When kZeros, a word for each
// group and eight rows follows the scales' records.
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
  static constexpr bool kOneFactor = false, kInterleaved = kNibblesInterleaved;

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
    SD_INLINE void request(bool wanted, char* to, int thread, int stage) const {
      scales.request(wanted, to, thread, stage);
      if (kZeros) zeros.request(wanted, to + Scales::kBytes, thread, stage);
    }
  };

  struct Eight {
    static constexpr int kLift = kFp16 ? 15 : 127, kShort = kFp16 ? 9 : 6;
    u32 codes[kSteps], offsets[kGroups];  // the latter are -zero point / 2^kShort
    const Scale* scales;

    template <typename Panel>
    SD_INLINE void read(const Panel& panel, int eight) {
      panel.words(codes, eight);
      scales = Scales::template of_row<Scale>(panel, eight);
      const u32* zeros = Zeros::template of_row<u32>(panel, eight, Scales::kBytes);
      SD_UNROLL for (int i = 0; i < kGroups; ++i) {
        const u32 own = kZeros ? (zeros[i] >> (panel.lane & 28) & 15) * 0x10001 : 0;
        offsets[i] =
            kZeros ? multiply_pair(own, power_pair(kLift) | kSigns) : power_pair(3 - kShort) | kSigns;
      }
    }
    SD_INLINE void expand(u32 (&w)[4], int step) const {
      SD_UNROLL for (int j = 0; j < 4; ++j) {
        const int up = kInterleaved ? j % 2 * 4 : 0;  // an odd pair is taken where it lies
        const u32 own = nibble_pair(codes[step], j - up / 4) & 0x000f000f << up;
        w[j] = fma_pair(own, power_pair(kLift - up), offsets[step / kStepsAFactor]);
      }
    }
    SD_INLINE float factor(int group) const { return float(scales[group]) * (1 << kShort); }
  };
};
