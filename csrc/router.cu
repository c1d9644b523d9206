// The norm before a layer of experts, the router's logits in FP32, and the logit of the shared expert's gate.
//
// A block owns kRows rows of the router for kTokens tokens. It holds them in registers and takes next to no shared memory,
// so it fits between two stages that fill an SM. One block also writes each token's normed row.
//
// Before the PDL wait: the weights. Assumes kHidden % 8 == 0 and 16-byte alignment.
#include <common.cuh>

struct Params {
  const bf16 *hidden, *norm, *router, *shared_gate;
  bf16* normed;
  float* logits;  // [kBatch, kLogits]; the shared gate's comes last
  float eps;
};

constexpr int kWarps = kThreads / 32, kHeld = ceil_div(kHidden, 8 * kThreads);
using Sums = float[kTokens][kRows + 1][kWarps];  // the rows' products, then the squares
static_assert(sizeof(Sums) == kSharedBytes && kTokens * kRows <= kThreads);

extern "C" __global__ void __launch_bounds__(kThreads) sd_router(const __grid_constant__ Params p) {
  release_dependents();
  Sums& sums = *reinterpret_cast<Sums*>(shared_memory());
  const int first_row = blockIdx.x * kRows, first_token = blockIdx.y * kTokens, tokens = lesser(kTokens, kBatch - first_token);
  const auto column = [](int i) { return (i * kThreads + int(threadIdx.x)) * 8; };
  const auto held = [&](const bf16* row, int i) { return column(i) < kHidden ? load<8>(row + column(i)) : Vector<bf16, 8>{}; };

  Vector<bf16, 8> norm[kHeld], weights[kRows][kHeld];
  SD_UNROLL for (int i = 0; i < kHeld; ++i) {
    norm[i] = held(p.norm, i);
    SD_UNROLL for (int r = 0; r < kRows; ++r) {
      const int row = lesser(first_row + r, kLogits - 1);
      weights[r][i] = held(row < kExperts ? p.router + row * kHidden : p.shared_gate, i);
    }
  }
  wait_for_producer();

  float own[kTokens][kRows + 1] = {};
  SD_UNROLL for (int i = 0; i < kHeld; ++i) {
    SD_UNROLL for (int t = 0; t < kTokens; ++t) {
      const auto x = held(p.hidden + (first_token + lesser(t, tokens - 1)) * kHidden, i);
      SD_UNROLL for (int j = 0; j < 8; ++j) {
        const float value = float(x.at[j]), scaled = value * (float(norm[i].at[j]) + kNormOffset);
        SD_UNROLL for (int r = 0; r < kRows; ++r) own[t][r] += scaled * float(weights[r][i].at[j]);
        own[t][kRows] += value * value;
      }
    }
  }
  SD_UNROLL for (int t = 0; t < kTokens; ++t) {
    SD_UNROLL for (int r = 0; r <= kRows; ++r) {
      const float sum = lane_sum(own[t][r]);
      if (threadIdx.x % 32 == 0) sums[t][r][threadIdx.x / 32] = sum;
    }
  }
  __syncthreads();

  const auto total = [&](int t, int r) {
    float sum = 0;
    SD_UNROLL for (int w = 0; w < kWarps; ++w) sum += sums[t][r][w];
    return sum;
  };
  const auto scale_of = [&](int t) { return rsqrtf(total(t, kRows) * (1.f / kHidden) + p.eps); };
  if (const int t = threadIdx.x / kRows, r = threadIdx.x % kRows; t < tokens && first_row + r < kLogits)
    p.logits[(first_token + t) * kLogits + first_row + r] = total(t, r) * scale_of(t);
  for (int t = blockIdx.x; t < tokens; t += gridDim.x) {
    const float scale = scale_of(t);
    SD_UNROLL for (int i = 0; i < kHeld; ++i) {
      auto x = held(p.hidden + (first_token + t) * kHidden, i);
      SD_UNROLL for (int j = 0; j < 8; ++j) x.at[j] = bf16(float(x.at[j]) * scale * (float(norm[i].at[j]) + kNormOffset));
      if (column(i) < kHidden) store(p.normed + (first_token + t) * kHidden + column(i), x);
    }
  }
}
