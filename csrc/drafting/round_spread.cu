// Makes the rows of a verify step: each sequence's last token, and then as many of its drafts as its limits
// allow. The other rows are padding.
//
// Before the PDL wait: nothing.
#include <drafting/round.cuh>

using Params = Round;

extern "C" __global__ void __launch_bounds__(kThreads) sd_round_spread(const __grid_constant__ Params p) {
  wait_for_producer();
  const int index = threadIdx.x, slot = p.slots[blockIdx.x], position = p.positions[blockIdx.x] + index;
  if (index >= p.width) return;
  const Limits& limits = p.limits[blockIdx.x];
  const bool is_live = slot >= 0 && index <= lesser(p.depth, limits.drafts) && position < limits.end;
  const int token = !is_live ? 0 : index ? p.draft(index - 1) : p.tokens[blockIdx.x];
  p.row_tokens[p.row()] = token == kNoToken ? 0 : token;
  p.row_slots[p.row()] = is_live ? slot : -1;
  p.row_positions[p.row()] = is_live ? position : 0;
}
