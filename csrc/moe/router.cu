// The norm before a layer of experts, the router's logits in FP32, and the logit of the shared expert's gate.
//
// A block owns eight rows of the router for eight tokens, and its warps share out K. It holds the weights in
// registers and takes next to no shared memory, so it fits between two stages that fill an SM. The norm's
// weight multiplies the router's ahead of time, and the tokens fill the MMA's other eight rows, so the same
// product gives their squares on its diagonal.
//
// Before the PDL wait: the weights. Assumes kHidden % 8 == 0 and 16-byte alignment.
#include <common/common.cuh>

struct Params {
  const Element *hidden, *norm, *router, *shared_gate;
  Element* normed;
  float* logits;  // [kBatch, kLogits]; the shared gate's comes last
  float eps;
};

constexpr int kWarps = kThreads / 32, kHeld = ceil_div(kHidden, kWarps * 32);
using Sums = float[kWarps][9][8];  // by row, then the squares; by token
static_assert(sizeof(Sums) == kSharedBytes && kThreads >= 64);

extern "C" __global__ void __launch_bounds__(kThreads) sd_router(const __grid_constant__ Params p) {
  release_dependents();
  Sums& sums = *reinterpret_cast<Sums*>(shared_memory());
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  const int first_row = blockIdx.x * 8, first_token = blockIdx.y * 8,
            tokens = lesser(8, kBatch - first_token);
  // Eight neighbouring columns. Both operands take them in this order, which is not the MMA's own; the sum is
  // the same.
  const auto held = [&](const Element* row, int i) {
    const int column = (i * kWarps + warp) * 32 + lane % 4 * 8;
    return column < kHidden ? load<4>(reinterpret_cast<const u32*>(row + column)) : Vector<u32, 4>{};
  };

  const int row = first_row + lane / 4;
  Vector<u32, 4> weights[kHeld], x[kHeld];
  SD_UNROLL for (int i = 0; i < kHeld; ++i) {
    const auto own =
        held(kLogits > kExperts && row >= kExperts ? p.shared_gate
                                                   : p.router + lesser(row, kExperts - 1) * kHidden,
             i);
    const auto scales = held(p.norm, i);
    SD_UNROLL for (int j = 0; j < 4; ++j) weights[i].at[j] =
        fma_pair(own.at[j], scales.at[j], kNormOffset ? own.at[j] : 0u);
  }
  // The normed rows are shared out from the last warp down, since the first two finish the logits.
  const int first_normed = (((kWarps - 1 - warp) * gridDim.x + blockIdx.x) * 32 + lane) * 8;
  auto norm = load<8>(p.norm + first_normed % kHidden);
  wait_for_producer();

  SD_UNROLL for (int i = 0; i < kHeld; ++i) x[i] =
      held(p.hidden + (first_token + lesser(lane / 4, tokens - 1)) * kHidden, i);
  auto values = load<8>(p.hidden + first_token * kHidden + lesser(first_normed, tokens * kHidden - 8));
  float products[2][4] = {};
  SD_UNROLL for (int i = 0; i < kHeld; ++i) {
    const auto &w = weights[i].at, &own = x[i].at;
    SD_UNROLL for (int j = 0; j < 4; j += 2)
        mma(products[j / 2], {w[j], own[j], w[j + 1], own[j + 1]}, own[j], own[j + 1]);
  }
  SD_UNROLL for (int i = 0; i < 2; ++i) {
    const int token = lane % 4 * 2 + i;
    sums[warp][lane / 4][token] = products[0][i] + products[1][i];
    if (token == lane / 4) sums[warp][8][token] = products[0][2 + i] + products[1][2 + i];
  }
  __syncthreads();

  const auto total = [&](int r, int t) {
    float sum = 0;
    SD_UNROLL for (int w = 0; w < kWarps; ++w) sum += sums[w][r][t];
    return sum;
  };
  const auto scale_of = [&](int t) { return rsqrtf(total(8, t) * (1.f / kHidden) + p.eps); };
  if (const int t = threadIdx.x / 8, r = threadIdx.x % 8; t < tokens && first_row + r < kLogits)
    p.logits[(first_token + t) * kLogits + first_row + r] = total(r, t) * scale_of(t);
  SD_NO_UNROLL for (int at = first_normed; at < tokens * kHidden; at += gridDim.x * kThreads * 8) {
    if (at != first_normed)
      values = load<8>(p.hidden + first_token * kHidden + at), norm = load<8>(p.norm + at % kHidden);
    const float scale = scale_of(at / kHidden);
    SD_UNROLL for (int j = 0; j < 8; ++j) values.at[j] =
        Element(float(values.at[j]) * scale * (float(norm.at[j]) + kNormOffset));
    store(p.normed + first_token * kHidden + at, values);
  }
}
