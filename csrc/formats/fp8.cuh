// FP8 weights. gemm/expanding.cuh says what a format provides.
//
// A scale serves kScaleRows rows, or all if that is 0; when kByBlock, of one panel. A lane reads 16 columns
// at once. A pair takes a permutation, a shift, a mask and a product.
#pragma once

#include <formats/e4m3.cuh>
#include <formats/scales.cuh>

template <typename Scale, int kScaleRows, bool kByBlock, int kUnit>
struct Fp8 {
  using Scales = ::Scales<sizeof(Scale), kUnit, kScaleRows, kByBlock>;
  static constexpr Kind kKind = Kind::kQuantized;
  static constexpr int kBits = 8, kScaleBytes = Scales::kBytes, kStepsAFactor = kSteps;
  static constexpr bool kOneFactor = !kByBlock, kInterleaved = false;

  static SD_INLINE int chunk_of(int step, int lane) { return step / 2 * 8 + 2 * lane + step % 2; }
  static SD_INLINE int swizzled(int chunk, int odd) { return chunk ^ odd; }

  template <int kTeam>
  struct ScaleLoader {
    typename Scales::template Loader<kTeam> scales;

    template <typename RowOf>
    SD_INLINE void seek(RowOf row_of, int thread, int k) {
      const int blocks = kByBlock ? ceil_div(k, kQuantizedK) : 1;
      scales.seek(row_of, &Matrix::scales, thread, blocks * sizeof(Scale));
    }
    SD_INLINE void request(bool wanted, char* to, int thread, int stage) const {
      scales.request(wanted, to, thread, stage);
    }
  };

  struct Eight {
    u32 codes[2][4];
    Scale scale;

    template <typename Panel>
    SD_INLINE void read(const Panel& panel, int eight) {
      SD_UNROLL for (int i = 0; i < 2; ++i) panel.sixteen(codes[i], eight, i);
      scale = *Scales::template of_row<Scale>(panel, eight);
    }
    SD_INLINE void expand(u32 (&w)[4], int step) const {
      SD_UNROLL for (int j = 0; j < 4; ++j) w[j] = from_e4m3(codes[step / 2][step % 2 * 2 + j / 2], j % 2);
    }
    SD_INLINE float factor(int) const { return float(scale); }
  };
};
