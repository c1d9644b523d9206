// The mixed-input projection, for up to 64 tokens on sm_90: mixed.cuh with warp-level MMA.
#include <gemm/mixed.cuh>

struct ByWarp {
  static constexpr bool kOnWgmma = false;

  template <typename Eight, int kStepsAFactor>
  static SD_INLINE void add(Product& product, const Staged& panel) {
    const auto take_tokens = [&](u32 (&x)[4], int t, int step) { panel.tokens(x, t, step); };
    expand_and_add<Eight, kStepsAFactor>(product, panel, take_tokens);
  }
};

extern "C" __global__ void __launch_bounds__(kThreads, kBlocksPerSm)
    sd_mixed(const __grid_constant__ Params p) {
  project<ByWarp>(p);
}
