// Reads a serving engine's description of a decode or verify step, and writes ours. One block owns a row.
//
// Every request has kWidth neighbouring rows. The kernel takes no part in PDL, so that a chain which follows
// it may read what it writes before the wait.
#include <common/common.cuh>

struct Params {
  const int* lengths;    // of each request, with the step's tokens
  const i64* places;     // of each row in the engine's cache; negative for padding
  const i64* positions;  // for the rotary embedding: [axes, rows]
  const int* axes;       // which of them each frequency takes
  const Table* table;    // [positions, kRotary]: cosines, then sines
  int *slots, *offsets;  // each row's request, and its token's place in that
  float* cos_sin;
  i64 axis_stride;
};

extern "C" __global__ void __launch_bounds__(kThreads) sd_host_rows(const __grid_constant__ Params p) {
  const int row = blockIdx.x, request = row / kWidth, old = p.lengths[request] - kWidth;
  const bool is_live = p.places[row] >= 0 && old >= 0;
  if (threadIdx.x == 0)
    p.slots[row] = is_live ? request : -1, p.offsets[row] = is_live ? old + row % kWidth : 0;
  for (int i = threadIdx.x; i < kRotary; i += kThreads) {
    const i64 position = p.positions[p.axes[i % (kRotary / 2)] * p.axis_stride + row];
    p.cos_sin[row * kRotary + i] = is_live ? float(p.table[position * kRotary + i]) : 0.f;
  }
}
