// GDN for kTokens tokens of each sequence, which walk over a state that stays in registers. No state is written: each token
// leaves a trail, from which gdn_accept.cu applies as many as are accepted.
//
// A block takes 1 / kSplits of the columns of one value head, and a cluster the head. A sequence's tokens are neighbouring
// rows, and its slot is its first row's.
//
// Before the PDL wait: the small weights, the slots and both states. So this kernel is for our own chain only.
#include <gdn_registers.cuh>

struct Params : Operands {
  float* steps;  // [rows, value heads, kStepPitch]: k, the factors of k in the new state, the decay
  bf16* inputs;  // [rows, channels], as the conv state takes them
};

constexpr int kWarps = kThreads / 32, kColumns = kValueDim / kSplits, kStepPitch = kKeyDim + kValueDim + 4;
static_assert(kThreads * kHeld == kColumns * 8 && kNorm);

struct Shared {
  float mixed[2][2 * kKeyDim + kColumns];  // for even and odd tokens
  float squares[kTokens][kSplits * kWarps];
  Barrier squares_in;
};
static_assert(sizeof(Shared) <= kSharedBytes);

extern "C" __global__ void __launch_bounds__(kThreads) sd_gdn_verify(const __grid_constant__ Params p) {
  release_dependents();
  Shared& shared = *reinterpret_cast<Shared*>(shared_memory());
  if constexpr (kSplits > 1) {
    if (threadIdx.x == 0) shared.squares_in.start(1), shared.squares_in.arrive_expecting(sizeof shared.squares), publish_barriers();
    cluster_arrive();
  }
  const int heads = p.key_heads * kGroup, channels = 2 * p.key_heads * kKeyDim + heads * kValueDim, lane = threadIdx.x % 32;
  const int split = blockIdx.x % kSplits, head = blockIdx.x / kSplits % heads, first_row = blockIdx.x / kSplits / heads * kTokens;
  const int held = threadIdx.x / 8 * kHeld, column = split * kColumns + held;
  const bool emits = lane % 8 < kHeld;
  const int emitted = column + (emits ? lane % 8 : 0), slot = checked(p, p.read_slots[first_row]);

  using OwnConv = Conv<kColumns>;
  OwnConv conv(p, head / kGroup, head * kValueDim + split * kColumns);
  const ALog a_log = p.a_log[head];
  const DtBias dt_bias = p.dt_bias[head];
  const float norm_weight = float(p.norm_weight[emitted]);
  StateTile state;
  if (slot >= 0) conv.read_history(p, slot), state.read(p, slot, head, column);
  if (kSplits > 1) cluster_wait();  // every block has started its barrier
  wait_for_producer();

  bf16* const out = p.out + first_row * p.out_stride + head * kValueDim + emitted;
  if (slot < 0) {
    for (int t = 0; t < kTokens && emits; ++t) out[t * p.out_stride] = bf16(0.f);
    return;
  }
  // Lane t has the gates of token t.
  const int gated_row = first_row + lane % kTokens;
  const bf16 a = p.a[gated_row * p.a_stride + gate_of(head)], b = p.b[gated_row * p.b_stride + gate_of(head)];
  bf16 inputs[kTokens][OwnConv::kRounds], z[kTokens];
  SD_UNROLL for (int t = 0; t < kTokens; ++t) {
    conv.read_token(p, first_row + t);
    SD_UNROLL for (int r = 0; r < OwnConv::kRounds; ++r) inputs[t][r] = conv.x[r];
    z[t] = p.z[(first_row + t) * p.z_stride + z_of(head * kValueDim) + emitted];
  }
  const float decays = decay_of(a_log, dt_bias, a), betas = sigmoid(float(b));
  const auto mix = [&](int t) {
    SD_UNROLL for (int r = 0; r < OwnConv::kRounds; ++r) {
      const int i = r * kThreads + threadIdx.x;
      conv.x[r] = inputs[t][r];
      if (i < OwnConv::kChannels && (i >= 2 * kKeyDim || (head % kGroup == 0 && split == 0)))
        p.inputs[i64(first_row + t) * channels + conv.channel[r]] = inputs[t][r];
    }
    conv.apply(shared.mixed[t % 2]), conv.shift();
  };

  float results[kTokens];
  mix(0);
  SD_UNROLL for (int t = 0; t < kTokens; ++t) {
    __syncthreads();
    if (t + 1 < kTokens) mix(t + 1);
    const float* const mixed = shared.mixed[t % 2];
    const float decay = __shfl_sync(~0u, decays, t), beta = __shfl_sync(~0u, betas, t);
    float delta[kHeld];
    const float squares = lane_sum<8, 32>(state.solve(p, mixed, mixed + 2 * kKeyDim + held, decay, beta, delta, results[t]));
    float* const mine = &shared.squares[t][split * kWarps + threadIdx.x / 32];
    if (lane < kSplits) {
      if constexpr (kSplits > 1) send(lane, mine, squares, shared.squares_in);
      else *mine = squares;
    }
    if (t + 1 < kTokens) state.update(mixed + kKeyDim, decay, delta);

    float* const step = p.steps + (i64(first_row + t) * heads + head) * kStepPitch;
    SD_UNROLL for (int c = 0; c < kHeld; ++c)
      if (lane % 8 == c) step[kKeyDim + column + c] = delta[c];
    if (split == 0 && threadIdx.x == 0) step[kKeyDim + kValueDim] = decay;
    for (int i = threadIdx.x; split == 0 && i < kKeyDim; i += kThreads) step[i] = mixed[kKeyDim + i];
  }
  if constexpr (kSplits > 1) shared.squares_in.wait(0);
  else __syncthreads();

  float total = 0;
  SD_UNROLL for (int i = 0; i < kSplits * kWarps; ++i) total += shared.squares[lane % kTokens][i];
  const float scales = rsqrtf(total * (1.f / kValueDim) + p.eps);
  SD_UNROLL for (int t = 0; t < kTokens; ++t) {
    const float value = results[t] * (__shfl_sync(~0u, scales, t) * norm_weight * silu(float(z[t])));
    if (emits) out[t * p.out_stride] = bf16(value);
  }
}
