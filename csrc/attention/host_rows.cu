// Reads a serving engine's description of a decode or verify step, and writes ours. One block owns a row.
//
// Every request has kWidth neighbouring rows. The kernel takes no part in PDL, so that a chain which follows
// it may read what it writes before the wait.
//
// If kWave, it also deals so many splits of attention out among the requests, by their lengths. Each gets at
// least one and at most kMost, so kWave + requests are enough. With equal splits, one long request among
// short ones would be read by a few SMs while the others idle.
#include <common/common.cuh>

struct Params {
  const int* lengths;    // of each request, with the step's tokens
  const i64* places;     // of each row in the engine's cache; negative for padding
  const i64* positions;  // for the rotary embedding: [axes, rows]
  const int* axes;       // which of them each frequency takes
  const Table* table;    // [positions, kRotary]: cosines, then sines
  int *slots, *offsets;  // each row's request, and its token's place in that
  float* cos_sin;
  int *shares, *splits;  // `Shares` of operands.py
  i64 axis_stride;
};

SD_INLINE void deal_splits(const Params& p, int request) {
  const int requests = gridDim.x / kWidth, own = threadIdx.x;
  int *const lengths = reinterpret_cast<int*>(shared_memory()), *const counts = lengths + kThreads;
  lengths[own] = own < requests && p.places[own * kWidth] >= 0 ? p.lengths[own] : 0;
  __syncthreads();
  float total = 1;
  for (int i = 0; i < requests; ++i) total += lengths[i];
  // Rounded down at a half, so that equal requests take no more than the wave.
  const int fair = lesser(int(lengths[own] / total * kWave + 0.4f), kMost);
  counts[own] = fair ? fair : lengths[own] > 0 || own == 0;
  __syncthreads();
  int first = 0;
  for (int i = 0; i < request; ++i) first += counts[i];
  const int count = counts[request], end = request == requests - 1 ? kWave + requests : first + count;
  if (own == 0) p.splits[request] = count;
  for (int split = own; first + split < end; split += kThreads)
    store(p.shares + 4 * (first + split), Vector<int, 4>{{split < count ? request : -1, split, count, 0}});
}

extern "C" __global__ void __launch_bounds__(kThreads) sd_host_rows(const __grid_constant__ Params p) {
  const int row = blockIdx.x, request = row / kWidth, old = p.lengths[request] - kWidth;
  const bool is_live = p.places[row] >= 0 && old >= 0;
  if (threadIdx.x == 0)
    p.slots[row] = is_live ? request : -1, p.offsets[row] = is_live ? old + row % kWidth : 0;
  for (int i = threadIdx.x; i < kRotary; i += kThreads) {
    const i64 position = p.positions[p.axes[i % (kRotary / 2)] * p.axis_stride + row];
    p.cos_sin[row * kRotary + i] = is_live ? float(p.table[position * kRotary + i]) : 0.f;
  }
  if (kWave && row % kWidth == 0) deal_splits(p, request);
}
