// Applies the first tokens of the pending updates that gdn_verify.cu has left, in every layer at once: S =
// decay S + k delta^T for each, and the conv state moves on by as many.
//
// A block owns kRows rows of one value head's state, and a share of the conv's channels. It is launched
// without PDL.
// Assumes our own pools: dense, FP32, K contiguous; and conv state as [slots, kHistory, channels].
#include <gdn/gdn_pools.cuh>

struct Params {
  const Pools* layers;
  const float* steps;  // [layers, rows, kHeads, kStepPitch]
  const Element* inputs;  // [layers, rows, kChannels]
  const int* accepted;  // [sequences, 3]: the slot, its first row, and the count, which may be 0
  int rows;
};

constexpr int kStepPitch = kKeyDim + kValueDim + 4, kRuns = kRows * kKeyDim / 4,
              kHeld = ceil_div(kRuns, kThreads);

extern "C" __global__ void __launch_bounds__(kThreads, 5) sd_gdn_accept(const __grid_constant__ Params p) {
  const int head = blockIdx.x / (kValueDim / kRows), first = blockIdx.x % (kValueDim / kRows) * kRows;
  const int *const accepted = p.accepted + 3 * blockIdx.z, slot = accepted[0], count = accepted[2];
  const i64 first_row = i64(blockIdx.y) * p.rows + accepted[1];
  const Pools pools = p.layers[blockIdx.y];
  if (count == 0) return;
  const auto for_each_run = [&](auto visit) {
    SD_UNROLL for (int i = 0; i < kHeld; ++i)
      if (const int at = (i * kThreads + threadIdx.x) * 4; at < 4 * kRuns) visit(i, at);
  };

  float* const state = pools.state + ((i64(slot) * kHeads + head) * kValueDim + first) * kKeyDim;
  Vector<float, 4> held[kHeld];
  for_each_run([&](int i, int at) { held[i] = load<4>(state + at); });
  // The block's part of each step, all in flight at once.
  constexpr int kOwnPitch = kKeyDim + kRows + 4;
  float* const steps = reinterpret_cast<float*>(shared_memory());
  for (int i = threadIdx.x * 4; i < count * kOwnPitch; i += kThreads * 4) {
    const int at = i % kOwnPitch, skipped = at < kKeyDim           ? 0
                                            : at < kKeyDim + kRows ? first
                                                                   : kValueDim - kRows;
    copy_async(steps + i, p.steps + ((first_row + i / kOwnPitch) * kHeads + head) * kStepPitch + at + skipped,
               true);
  }
  commit_copies(), wait_for_copies<0>();
  __syncthreads();
  for (const float* step = steps; step < steps + count * kOwnPitch; step += kOwnPitch) {
    const float decay = step[kKeyDim + kRows];
    for_each_run([&](int i, int at) {
      const auto k = load<4>(step + at % kKeyDim);
      const float delta = step[kKeyDim + at / kKeyDim];
      SD_UNROLL for (int j = 0; j < 4; ++j) held[i].at[j] = decay * held[i].at[j] + k.at[j] * delta;
    });
  }
  for_each_run([&](int i, int at) { store(state + at, held[i]); });

  Element* const history = pools.history + i64(slot) * kHistory * kChannels;
  for (int channel = blockIdx.x * kThreads + threadIdx.x; channel < kChannels;
       channel += gridDim.x * kThreads) {
    SD_UNROLL for (int age = 0; age < kHistory; ++age) {
      const int from = age + count;
      history[age * kChannels + channel] =
          from < kHistory ? history[from * kChannels + channel]
                          : p.inputs[(first_row + from - kHistory) * kChannels + channel];
    }
  }
}
