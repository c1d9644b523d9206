// The wide mixed-input projection, for 9 to 64 tokens on sm_90a: mixed.cuh with wgmma.
//
// The expanded weights are the 64-row operand, in registers. A warpgroup reads the tokens where they were
// prepared, once for its four warps. Its sums lie as those of warp-level MMA do.
#include <gemm/wgmma.cuh>
#include <gemm/mixed.cuh>

static_assert(kRowTiles == 1 && kRowWarps % 4 == 0 && kTokenRows % 8 == 0);

struct ByWarpgroup {
  static constexpr bool kOnWgmma = true;

  template <typename Eight, int kStepsAFactor>
  static SD_INLINE void add(Product& product, const Staged& panel) {
    constexpr int kRun = kStepsAFactor ? kStepsAFactor : kSteps, kAtOnce = lesser(kRun, 2);
    using Sums = float[4 * kTokenTiles];
    Sums &total = reinterpret_cast<Sums&>(product.sums), unscaled, &sums = kStepsAFactor ? unscaled : total;
    Eight eights[2];
    SD_UNROLL for (int i = 0; i < 2; ++i) eights[i].read(panel, i);
    SD_UNROLL for (int first = 0; first < kSteps; first += kAtOnce) {
      u32 fragments[2 * kAtOnce][4];
      SD_UNROLL for (int step = 0; step < kAtOnce; ++step) {
        SD_UNROLL for (int i = 0; i < 2; ++i) {
          u32 w[4];
          eights[i].expand(w, first + step);
          SD_UNROLL for (int j = 0; j < 4; ++j) fragments[2 * step + j / 2][j % 2 * 2 + i] = w[j];
        }
      }
      const char* const tokens = panel.stage + token_at(panel.own, 0, 4 * first);
      start_wgmma<kTokenRows>(sums, fragments, tokens, !kStepsAFactor || first % kRun);
      if ((first + kAtOnce) % kRun) continue;
      finish_wgmma(sums);
      const float factors[2] = {eights[0].factor(first / kRun), eights[1].factor(first / kRun)};
      SD_UNROLL for (int i = 0; i < (kStepsAFactor ? 4 * kTokenTiles : 0); ++i)
        total[i] += factors[i / 2 % 2] * sums[i];
    }
  }
};

extern "C" __global__ void __launch_bounds__(kThreads, kBlocksPerSm)
    sd_mixed_wide(const __grid_constant__ Params p) {
  project<ByWarpgroup>(p);
}
