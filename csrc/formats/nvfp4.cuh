// NVFP4 weights. gemm/quantized.cuh says what a format provides.
//
// An MMA spans several groups of 16, so their scales multiply the codes; the product has six bits, and is exact.
// A lane takes 32 neighbouring columns, and so needs two scales. The global scale serves kGlobalRows rows, or
// all if that is 0, and ends each row's record. Assumes k % 64 == 0.
#pragma once

#include <formats/e4m3.cuh>
#include <formats/scales.cuh>

template <int kGlobalRows, bool kDivides>
struct Nvfp4 {
  using Scales = ::Scales<kQuantizedK / 16, true, sizeof(float)>;
  static constexpr Kind kKind = Kind::kQuantized;
  static constexpr int kBits = 4, kScaleBytes = Scales::kBytes, kStepsAFactor = kSteps;
  static constexpr bool kInterleaved = kNibblesInterleaved;

  static SD_INLINE int chunk_of(int step, int lane) { return 4 * lane + step; }

  template <int kTeam>
  struct ScaleLoader {
    using Rows = typename Scales::template Loader<kTeam>;
    Rows scales;
    const char* globals[Rows::kOwn];

    template <typename RowOf>
    SD_INLINE void seek(RowOf row_of, int thread, int k) {
      scales.template seek<1>(row_of, thread, k / 16);
      SD_UNROLL for (int i = 0; i < Rows::kOwn; ++i) {
        const MatrixRow row = row_of(lesser(thread + i * kTeam, kRows - 1));
        globals[i] = row.matrix.extra + sizeof(float) * serving<kGlobalRows>(row.index);
      }
    }
    SD_INLINE void request(bool wanted, char* to, int thread, int index) const {
      scales.request(wanted, to, thread, index);
      SD_UNROLL for (int i = 0; i < Rows::kOwn; ++i)
        copy_word_async_if(wanted & Rows::has_row(thread, i),
                           to + (thread + i * kTeam) * Scales::kRecordBytes + Scales::kMoreAt, globals[i], 4);
    }
  };

  struct Eight {
    // A code's bits in their places stand for 2^-126 times its value, or 2^-14 in FP16. The scale makes up for
    // all but 2^7 of that, which is as much as the largest one can.
    static constexpr u32 kLift = power_pair(kFp16 ? 7 : 119);
    u32 codes[kSteps], scales;
    float global;

    SD_INLINE void read(const char* panel, int index, int first, int lane) {
      load_pairs(codes, Codes<kBits>::at(panel, first, lane / 4, lane % 4));
      const char* record = Scales::template of_row<char>(panel + Codes<kBits>::kBytes, index, first + lane / 4);
      scales = multiply_pair(from_e4m3(reinterpret_cast<const u16*>(record)[lane % 4], 0), kLift);
      global = *reinterpret_cast<const float*>(record + Scales::kMoreAt);
    }
    SD_INLINE void expand(u32 (&w)[4], int step) const {
      const u32 scale = __byte_perm(scales, 0, step < 2 ? 0x1010 : 0x3232);
      SD_UNROLL for (int j = 0; j < 4; ++j) {
        // One copy of a code brings its sign to the top, and another its three other bits below the exponent's.
        const int up = kInterleaved ? j % 2 * 4 : 0;  // an odd pair is taken where it lies beside the even one
        const u32 own = nibble_pair(codes[step], j - up / 4) & 0x000f000f << up;
        const u32 bits = kFp16 ? (own << (12 - up) | own << (9 - up)) & 0x8e008e00
                               : own * (0x1040 >> up) & 0x81c081c0;
        w[j] = multiply_pair(bits, scale);
      }
    }
    SD_INLINE float factor(int) const { return kDivides ? __fdividef(128.f, global) : 128.f * global; }
  };
};
