// Keeps each sequence's latest states in a ring, by their position. One block owns a row. Of a longer run of
// rows, only the last kRecent are kept, so no two write the same place.
//
// Before the PDL wait: slots and positions. Assumes 16-byte aligned rows.
#include <common/common.cuh>

struct Params {
  const int *slots, *positions;
  const Element* states;
  Element* recent;  // [slots, kRecent, hidden]
  int hidden;
};

extern "C" __global__ void __launch_bounds__(kThreads) sd_remember(const __grid_constant__ Params p) {
  release_dependents();
  const int row = blockIdx.x, slot = p.slots[row], position = p.positions[row];
  const bool is_replaced = row + kRecent < gridDim.x && p.slots[row + kRecent] == slot;
  wait_for_producer();
  if (slot < 0 || is_replaced) return;
  Element* const to = p.recent + (i64(slot) * kRecent + position % kRecent) * p.hidden;
  for (int i = threadIdx.x * 8; i < p.hidden; i += kThreads * 8)
    store(to + i, load<8>(p.states + i64(row) * p.hidden + i));
}
