// NVFP4 weights. gemm/expanding.cuh says what a format provides.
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
  using Globals = ::Scales<sizeof(float), 4, kGlobalRows, false>;
  static constexpr Kind kKind = Kind::kQuantized;
  static constexpr int kBits = 4, kScaleBytes = Scales::kBytes + Globals::kBytes, kStepsAFactor = kSteps;
  static constexpr bool kOneFactor = true, kInterleaved = kNibblesInterleaved;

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
    SD_INLINE void request(bool wanted, char* to, int thread, int stage) const {
      scales.request(wanted, to, thread, stage);
      globals.request(wanted, to + Scales::kBytes, thread, stage);
    }
  };

  struct Eight {
    // A code's bits in their places stand for 2^-126 times its value, or 2^-14 in FP16. The scale makes up
    // for all but 2^7 of that, which is as much as the largest one can.
    static constexpr u32 kLift = power_pair(kFp16 ? 7 : 119);
    u32 codes[kSteps], scales;
    float global;

    template <typename Panel>
    SD_INLINE void read(const Panel& panel, int eight) {
      panel.sixteen(codes, eight, 0);
      const u16 own = Scales::template of_row<u16>(panel, eight)[panel.lane % 4];
      scales = multiply_pair(from_e4m3(own, 0), kLift);
      global = *Globals::template of_row<float>(panel, eight, Scales::kBytes);
    }
    SD_INLINE void expand(u32 (&w)[4], int step) const {
      const u32 scale = spread_half(scales, step / 2);
      SD_UNROLL for (int j = 0; j < 4; ++j) w[j] = multiply_pair(placed(codes[step], j) & kKept, scale);
    }
    SD_INLINE float factor(int) const { return kDivides ? __fdividef(128.f, global) : 128.f * global; }

   private:
    // A code's sign belongs at the top, and its three other bits kGap lower than they would then be.
    static constexpr int kGap = kFp16 ? 3 : 6;
    static constexpr u32 kKept = kSigns | 0x70007000 >> kGap;

    // Pair j, among other bits. One merging of two shifted words serves two pairs, kApart codes apart.
    static SD_INLINE u32 placed(u32 codes, int j) {
      if (!kInterleaved) {
        const u32 own = nibble_pair(codes, j) & 0x000f000f;
        return kFp16 ? own << 12 | own << 9 : own * 0x1040;
      }
      constexpr int kApart = kFp16 ? 2 : 1;
      const int upper = j | kApart, up = 12 - 4 * upper;
      const u32 rest = up < kGap ? codes >> (kGap - up) : codes << (up - kGap);
      return pick_bits(codes << up, rest, kSigns | kSigns >> 4 * kApart) << 4 * (upper - j);
    }
  };
};
