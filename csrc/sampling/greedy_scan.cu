// The partial argmax of logits that a stock GEMM made. A row's blocks take interleaved parts of it.
//
// Before the PDL wait: nothing. Assumes rows that start and end on multiples of kWidth logits.
#include <sampling/candidates.cuh>

struct Params {
  const Element* logits;
  u64* candidates;  // [rows, kCandidates]
  i64 stride;
  int vocabulary;
};

extern "C" __global__ void __launch_bounds__(kThreads) sd_greedy_scan(const __grid_constant__ Params p) {
  release_dependents();
  wait_for_producer();
  const Element* logits = p.logits + blockIdx.y * p.stride;
  u64 best = 0;
  _Pragma("unroll 4") for (int i = (blockIdx.x * kThreads + threadIdx.x) * kWidth; i < p.vocabulary;
                           i += kCandidates * kThreads * kWidth) {
    const auto run = load<kWidth>(logits + i);
    SD_UNROLL for (int j = 0; j < kWidth; ++j) best = better(best, candidate(run.at[j], i + j));
  }
  partial_argmax(p.candidates, blockIdx.y, best);
}
