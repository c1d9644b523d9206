// NVFP4 weights. gemm/quantized.cuh says what a format provides.
//
// An MMA spans several groups of 16, so their scales multiply the codes; the product has six bits, and is
// exact. A lane takes 32 neighbouring columns, and so needs two scales. The global scale serves kGlobalRows
// rows, or all if that is 0. Assumes k % 64 == 0.
#pragma once

#include <formats/e4m3.cuh>
#include <formats/scales.cuh>

template <int kGlobalRows, bool kDivides, int kUnit>
struct Nvfp4 {
  using Scales = ::Scales<kQuantizedK / 16, kUnit, 1>;
  using Globals = ::Scales<sizeof(float), 4, kGlobalRows>;
  static constexpr Kind kKind = Kind::kQuantized;
  static constexpr int kBits = 4, kScaleBytes = Scales::kBytes + Globals::kBytes, kStepsAFactor = kSteps;
  static constexpr bool kInterleaved = kNibblesInterleaved;

  static SD_INLINE int chunk_of(int step, int lane) { return 4 * lane + step; }
  static SD_INLINE int swizzled(int chunk, int odd) { return chunk ^ (chunk >> 2 & 2) ^ odd; }

  template <int kTeam>
  struct ScaleLoader {
    typename Scales::template Loader<kTeam> scales;
    typename Globals::template Loader<kTeam> globals;

    template <typename RowOf>
    SD_INLINE void seek(RowOf row_of, int thread, int k) {
      scales.seek(row_of, &Matrix::scales, thread, k / 16);
      globals.seek(row_of, &Matrix::extra, thread, sizeof(float));
    }
    SD_INLINE void request(bool wanted, char* to, int thread, int index) const {
      scales.request(wanted, to, thread, index);
      globals.request(wanted, to + Scales::kBytes, thread, 0);
    }
  };

  struct Eight {
    // A code's bits in their places stand for 2^-126 times its value, or 2^-14 in FP16. The scale makes up
    // for all but 2^7 of that, which is as much as the largest one can.
    static constexpr u32 kLift = power_pair(kFp16 ? 7 : 119);
    u32 codes[kSteps], scales;
    float global;

    SD_INLINE void read(const char* panel, int index, int first, int lane) {
      load_pairs(codes, Codes<kBits>::at(panel, first, lane / 4, lane % 4));
      const char* const rest = panel + Codes<kBits>::kBytes;
      const u16 own = Scales::template of_row<u16>(rest, index, first, lane / 4)[lane % 4];
      scales = multiply_pair(from_e4m3(own, 0), kLift);
      global = *Globals::template of_row<float>(rest + Scales::kBytes, 0, first, lane / 4);
    }
    SD_INLINE void expand(u32 (&w)[4], int step) const {
      const u32 scale = __byte_perm(scales, 0, step < 2 ? 0x1010 : 0x3232);
      SD_UNROLL for (int j = 0; j < 4; ++j) {
        // One copy of a code brings its sign to the top, and another its three other bits below the
        // exponent's.
        const int up = kInterleaved ? j % 2 * 4 : 0;  // an odd pair is taken where it lies
        const u32 own = nibble_pair(codes[step], j - up / 4) & 0x000f000f << up;
        const u32 bits = kFp16 ? (own << (12 - up) | own << (9 - up)) & 0x8e008e00
                               : own * (0x1040 >> up) & 0x81c081c0;
        w[j] = multiply_pair(bits, scale);
      }
    }
    SD_INLINE float factor(int) const { return kDivides ? __fdividef(128.f, global) : 128.f * global; }
  };
};
