// The skinny projection, for up to 16 tokens, on weights of any format.
//
// Block b owns tiles b, b + gridDim.x, ... over the whole of K. Its warps take the panels of a tile in turn,
// each through a ring of its own, so the stream of weights meets no block-wide barrier and runs on into the
// next tile while this one is summed. With the same rows and warps, formats that hold the same values give
// the same bits.
//
// Before the PDL wait: the rings are filled with weights, and the first tile's heading is loaded.
#include <gemm/rings.cuh>

template <typename Format>
SD_INLINE void project(const typename Ring<Format>::Params& p) {
  using Ring = ::Ring<Format>;
  constexpr int kRingBytes = kStages * Ring::kStageBytes;
  static_assert(kThreads == kWarps * 32 &&
                kSharedBytes == kWarps * (kRingBytes + kPlaneFloats * sizeof(float)));
  release_if_chained(p);
  const int warp = Ring::this_warp(), lane = threadIdx.x % 32;
  const int tiles = Panels<Format>::tiles(p), steps = Ring::steps_of(p, warp);
  char* const start = Ring::place(shared_memory() + warp * kRingBytes);
  float* const planes = reinterpret_cast<float*>(shared_memory() + kWarps * kRingBytes);

  auto loader = Ring::loader_for(p, warp, lane, steps);
  Ring ring(p, loader, start, tiles, steps, warp, lane);
  ring.fill_weights();
  const Weighting weighting(p);
  wait_then_release(p);
  SD_UNROLL for (int stage = 0, step = 0; stage < kStages; ++stage, step = step + 1 == steps ? 0 : step + 1) {
    ring.fill_inputs(stage, step);
    commit_copies();
  }
  if (int(blockIdx.x) >= tiles) ring.prefetch_upcoming();

  for (int tile = blockIdx.x; tile < tiles; tile += gridDim.x) {
    const Epilogue<kThreads, Term> epilogue(p, Panels<Format>::span(p, tile), threadIdx.x);
    Product product(0, lane, weighting);
    auto decoder = ring.open(tile);
    SD_NO_UNROLL for (int panel = Ring::first(warp); panel < Ring::end(steps); ring.advance(panel)) {
      char* const stage = ring.stage();
      wait_for_copies<kStages - 1>();
      __syncwarp();
      const auto taken = ring.take(stage, decoder, panel, product);
      __syncwarp();
      ring.refill(stage);
      ring.finish(taken, product);
    }
    if (tile + gridDim.x >= tiles) ring.prefetch_upcoming();
    if (tile != blockIdx.x) __syncthreads();  // the previous tile's planes have been read
    product.write(planes + warp * kPlaneFloats);
    __syncthreads();
    epilogue.template finish<kWarps>(p, [&](int i) { return planes + i * kPlaneFloats; });
  }
}

using Params = Ring<Weights>::Params;

extern "C" __global__ void __launch_bounds__(kThreads, 2) sd_skinny(const __grid_constant__ Params p) {
  project<Weights>(p);
}
