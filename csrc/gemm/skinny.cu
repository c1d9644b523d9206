// The skinny projection, for up to 16 tokens.
//
// Block b owns tiles b, b + gridDim.x, ... over the whole of K. Its warps take the panels of a tile in turn,
// each through a ring of its own, so the stream of weights meets no block-wide barrier and runs on into the
// next tile while this one is summed.
//
// Before the PDL wait: the rings are filled with weights.
#include <gemm/accumulator.cuh>
#include <gemm/panels.cuh>

using Params = Operands;

constexpr int kRingBytes = kStages * kPanelBytes;
static_assert(kThreads == kWarps * 32 &&
              kSharedBytes == kWarps * (kRingBytes + kPlaneFloats * sizeof(float)));

extern "C" __global__ void __launch_bounds__(kThreads, 2) sd_skinny(const __grid_constant__ Params p) {
  release_if_chained(p);
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  const int tiles = ceil_div(p.n, kColumns), steps = ceil_div(p.k, kPanelK * kWarps);
  char* const ring = shared_memory() + warp * kRingBytes;
  float* const planes = reinterpret_cast<float*>(shared_memory() + kWarps * kRingBytes);

  PanelLoader<32> loader(lane);
  int next_tile = blockIdx.x, next_step = 0;
  const auto request = [&](char* panel, bool with_tokens) {
    if (next_step == 0) loader.seek(p, next_tile);
    loader.request_weights(p, panel, next_step * kWarps + warp);
    if (with_tokens) loader.request_tokens(p, panel, next_step * kWarps + warp);
    if (++next_step == steps) next_step = 0, next_tile += gridDim.x;
  };

  int filled = 0;
  SD_NO_UNROLL for (; filled < kStages && next_tile < tiles; ++filled)
      request(ring + filled * kPanelBytes, false);
  wait_then_release(p);
  SD_UNROLL for (int stage = 0, step = 0; stage < kStages; ++stage, step = step + 1 == steps ? 0 : step + 1) {
    if (stage < filled) loader.request_tokens(p, ring + stage * kPanelBytes, step * kWarps + warp);
    commit_copies();
  }

  int stage = 0;
  for (int tile = blockIdx.x; tile < tiles; tile += gridDim.x) {
    const Epilogue<kThreads> epilogue(p, tile * kColumns, p.n, threadIdx.x);
    Accumulator<ceil_div(kRows, 16), 1> accumulator(0, lane);
    SD_NO_UNROLL for (int step = 0; step < steps; ++step) {
      char* const panel = ring + stage * kPanelBytes;
      wait_for_copies<kStages - 1>();
      __syncwarp();
      accumulator.add(Panel{panel});
      __syncwarp();
      if (next_tile < tiles) request(panel, true);
      commit_copies();
      stage = stage + 1 == kStages ? 0 : stage + 1;
    }
    if (tile != blockIdx.x) __syncthreads();  // the previous tile's planes have been read
    accumulator.write(planes + warp * kPlaneFloats);
    __syncthreads();
    epilogue.finish<kWarps>(p, [&](int i) { return planes + i * kPlaneFloats; });
  }
}
