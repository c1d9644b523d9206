// The last node of a planned step: each row's best candidate becomes its next token and its position moves on, so the
// graph can be replayed without the host. The token also goes to the outbox, at the position that produced it.
// One warp owns a row.
//
// Before the PDL wait: nothing.
#include <greedy.cuh>

static_assert(kThreads == 32);

extern "C" __global__ void __launch_bounds__(kThreads) sd_greedy_feed(const __grid_constant__ Params p) {
  wait_for_producer();
  const int row = blockIdx.x, position = p.positions[row];
  u64 best = 0;
  for (int part = threadIdx.x; part < kParts; part += 32) best = better(best, p.candidates[row * kParts + part]);
  const int token = token_of(best_in_warp(best));
  if (threadIdx.x > 0) return;
  p.tokens[row] = token;
  p.positions[row] = position + 1;
  p.outbox[position % p.outbox_depth * gridDim.x + row] = token;
}
