// The best candidate in each of kParts interleaved parts of a row of logits. One block owns a part.
//
// Before the PDL wait: nothing. Assumes rows that start and end on multiples of kWidth logits.
#include <greedy.cuh>

static_assert(kSharedBytes == kThreads / 32 * sizeof(u64));

extern "C" __global__ void __launch_bounds__(kThreads) sd_greedy_scan(const __grid_constant__ Params p) {
  release_dependents();
  wait_for_producer();
  const bf16* logits = p.logits + blockIdx.y * p.logits_stride;
  u64 best = 0;
  _Pragma("unroll 4") for (int i = (blockIdx.x * kThreads + threadIdx.x) * kWidth; i < p.vocabulary; i += kParts * kThreads * kWidth) {
    const auto run = load<kWidth>(logits + i);
    SD_UNROLL for (int j = 0; j < kWidth; ++j) best = better(best, candidate(run.at[j], i + j));
  }
  u64* const of_warp = reinterpret_cast<u64*>(shared_memory());
  best = best_in_warp(best);
  if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = best;
  __syncthreads();
  if (threadIdx.x > 0) return;
  SD_UNROLL for (int warp = 1; warp < kThreads / 32; ++warp) best = better(best, of_warp[warp]);
  p.candidates[blockIdx.y * kParts + blockIdx.x] = best;
}
