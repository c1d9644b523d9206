// Writes the updates that gdn_batch.cu has buffered into the state, in every layer at once.
//
// A block owns one key head of a slot. It is launched without PDL. Assumes our own pools: dense, FP32, K
// contiguous.
#include <gdn/gdn_buffer.cuh>
#include <gdn/gdn_pools.cuh>

struct Params {
  const Pools* layers;
  const Update* updates;  // [layers, slots, key heads, kBuffered]
  int* counts;  // [layers, slots, key heads]
  const int* flushed;  // a slot for each blockIdx.x
  int slots;
};

constexpr int kFloats = kGroup * kValueDim * kKeyDim, kHeld = 8;

extern "C" __global__ void __launch_bounds__(kThreads) sd_gdn_flush(const __grid_constant__ Params p) {
  const i64 in_layer = i64(p.flushed[blockIdx.x]) * gridDim.y + blockIdx.y;
  const i64 owner = i64(blockIdx.z) * p.slots * gridDim.y + in_layer;
  const int count = p.counts[owner];
  if (count == 0) return;
  const Update* const updates = p.updates + owner * kBuffered;
  float* const state = p.layers[blockIdx.z].state + in_layer * kFloats;

  for (int first = threadIdx.x * 4; first < kFloats; first += kHeld * kThreads * 4) {
    const auto for_each_run = [&](auto visit) {
      SD_UNROLL for (int i = 0; i < kHeld; ++i)
        if (const int at = first + i * kThreads * 4; at < kFloats) visit(i, at);
    };
    Vector<float, 4> held[kHeld];
    for_each_run([&](int i, int at) { held[i] = load<4>(state + at); });
    SD_NO_UNROLL for (const Update* each = updates; each < updates + count; ++each)
      for_each_run([&](int i, int at) {
        const int column = at / kKeyDim;
        apply_update(held[i], each->decay[column / kValueDim], load<4>(each->k + at % kKeyDim),
                     each->delta[column]);
      });
    for_each_run([&](int i, int at) { store(state + at, held[i]); });
  }
  __syncthreads();  // all have read the count
  if (threadIdx.x == 0) p.counts[owner] = 0;
}
