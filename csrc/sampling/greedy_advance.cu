// The last node of a planned step: each row's best candidate becomes its next token and its position moves
// on, so the graph can be replayed without the host. The token also goes to the output ring, at the position
// that produced it, and the candidates go back to zero. One warp owns a row.
//
// Before the PDL wait: nothing.
#include <sampling/candidates.cuh>

struct Params {
  u64* candidates;  // [rows, kCandidates]
  int *tokens, *positions;
  int* output_ring;  // [ring_depth, rows], in pinned host memory
  int ring_depth;
};

static_assert(kThreads == 32 && kCandidates == 32);

extern "C" __global__ void __launch_bounds__(kThreads) sd_greedy_advance(const __grid_constant__ Params p) {
  wait_for_producer();
  const int row = blockIdx.x, position = p.positions[row];
  u64 best = p.candidates[row * kCandidates + threadIdx.x];
  p.candidates[row * kCandidates + threadIdx.x] = 0;
  SD_UNROLL for (int bit = 1; bit < 32; bit *= 2) best = better(best, __shfl_xor_sync(~0u, best, bit));
  if (threadIdx.x > 0) return;
  p.tokens[row] = token_of(best);
  p.positions[row] = position + 1;
  p.output_ring[position % p.ring_depth * gridDim.x + row] = token_of(best);
}
