// The streamed projection, for up to 64 tokens on sm_90 and later: pipeline.cuh with warp-level MMA.
//
// The warps of a group divide the tile's rows.
#include <gemm/accumulator.cuh>
#include <gemm/pipeline.cuh>

static_assert(kGroupWarps == 1 || kRows % (16 * kGroupWarps) == 0);

extern "C" __global__ void __launch_bounds__(kThreads, kBlocksPerSm)
    sd_stream(const __grid_constant__ Params p) {
  project<Accumulator<ceil_div(kRows, 16 * kGroupWarps), kGroupWarps>>(p);
}
