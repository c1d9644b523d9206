// The wide split-K projection, for 17 to 64 tokens on sm_90a: pipeline.cuh with wgmma.
//
// One warpgroup takes all the stages. The tokens are the 64-row operand, in registers, where the norm's
// weight can multiply them.
// The tile's rows are the other operand, read where they landed, so a tile may have any multiple of 8 of
// them.
#include <gemm/wgmma.cuh>
#include <gemm/pipeline.cuh>

static_assert(kGroupWarps == 4 && kDepth == 1 && kColumns % 8 == 0 && kStageBytes % 1024 == 0);

// A warp holds 16 tokens. Where they run out, lanes read the last one again and drop the result.
struct WideAccumulator {
  const int first_token, lane;
  const Weighting weighting;
  float sums[kRows / 2] = {}, squares[2] = {};

  SD_INLINE WideAccumulator(int warp, int lane, Weighting weighting)
      : first_token(16 * warp), lane(lane), weighting(weighting) {}

  SD_INLINE void add(Panel panel) {
    u32 x[4][4], scaled[4][4], scale[2][4];
    SD_UNROLL for (int i = 0; i < 4; ++i)
        load_matrices(x[i], panel.tokens(0, lesser(first_token + lane % 16, kTokens - 1), 2 * i + lane / 16));
    SD_UNROLL for (int i = 0; i < 2 * kNorm; ++i) load_matrices(scale[i], panel.norm(4 * i + lane / 8));
    SD_UNROLL for (int i = 0; i < 4; ++i) SD_UNROLL for (int j = 0; j < 4; ++j) scaled[i][j] =
        kNorm ? weighting(x[i][j], scale[i / 2][i % 2 * 2 + j / 2]) : x[i][j];
    start_wgmma<kRows>(sums, scaled, shared_memory() + panel.stage_at);
    SD_UNROLL for (int i = 0; i < 4 * kNorm; ++i) {
      SD_UNROLL for (int j = 0; j < 4; ++j) {
        const float low = of_pair(x[i][j], 0), high = of_pair(x[i][j], 1);
        squares[j % 2] += low * low + high * high;
      }
    }
    finish_wgmma(sums);
  }

  SD_INLINE void write(float* plane) const {
    SD_UNROLL for (int half = 0; half < 2; ++half) {
      const int token = first_token + 8 * half + lane / 4;
      const float total = kNorm ? lane_sum<1, 4>(squares[half]) : 0.f;
      if (token >= kTokens) continue;
      SD_UNROLL for (int i = 0; i < kRows / 8; ++i)
          store(plane + token * kPlanePitch + 8 * i + lane % 4 * 2,
                Vector<float, 2>{sums[4 * i + 2 * half] * weighting.undo,
                                 sums[4 * i + 2 * half + 1] * weighting.undo});
      if (kNorm && lane % 4 == 0) plane[token * kPlanePitch + kRows] = total;
    }
  }
};

extern "C" __global__ void __launch_bounds__(kThreads, 2) sd_wide(const __grid_constant__ Params p) {
  project<WideAccumulator>(p);
}
