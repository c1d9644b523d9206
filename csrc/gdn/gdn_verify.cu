// GDN for kTokens tokens of each sequence, which walk over a state that stays in registers. No state is
// written: each token leaves a pending update, from which gdn_accept.cu applies as many as are accepted.
//
// A block takes 1 / kSplits of the columns of one value head, and a cluster the head. A sequence's tokens are
// neighbouring rows, and its slot is its first row's. All that does not depend on the state is done for all
// tokens at once, before and after the walk, with a warp for each. The walk itself meets no barrier.
//
// With kSnapshots the state is vLLM's, `HostGdnState` of operands.py, and each token writes its own in the
// place of a pending update. A cluster is then a key head, since all its blocks read one conv state.
//
// Before the PDL wait: the small weights, the slots and both states. So this kernel is for our own chain
// only.
#include <gdn/gdn_registers.cuh>

struct Params : Operands {
  float* steps;  // [rows, value heads, kStepPitch]: k, the factors of k in the new state, the decay
  Element* inputs;  // [rows, channels], as the conv state takes them
  const int* accepted;
  i64 slots_stride;
};

constexpr int kWarps = kThreads / 32, kColumns = kValueDim / kSplits, kStepPitch = kKeyDim + kValueDim + 4;
constexpr int kCluster = kSnapshots ? kGroup * kSplits : kSplits;
// A warp's tokens; a lane's columns.
constexpr int kTurns = ceil_div(kTokens, kWarps), kOutputs = ceil_div(kColumns, 32);
static_assert(kThreads * kHeld == kColumns * 8 && kNorm);

struct Shared {
  float mixed[kTokens][2 * kKeyDim + kColumns];  // the outputs take the place of v
  float deltas[kTokens][kColumns];
  KeyScales scales[kTokens];
  float decays[kTokens], betas[kTokens], squares[kTokens][kSplits];
  Barrier squares_in;
};
static_assert(sizeof(Shared) <= kSharedBytes);

extern "C" __global__ void __launch_bounds__(kThreads, kHeld > 1 ? 1 : kTokens > 8 ? 2 : 3)
    sd_gdn_verify(const __grid_constant__ Params p) {
  release_dependents();
  Shared& shared = *reinterpret_cast<Shared*>(shared_memory());
  if constexpr (kSplits > 1) {
    if (threadIdx.x == 0)
      shared.squares_in.start(1), shared.squares_in.arrive_expecting(sizeof shared.squares),
          publish_barriers();
    cluster_arrive();
  }
  const int heads = p.key_heads * kGroup, channels = 2 * p.key_heads * kKeyDim + heads * kValueDim;
  const int split = blockIdx.x % kSplits, head = blockIdx.x / kSplits % heads,
            first_row = blockIdx.x / kSplits / heads * kTokens;
  const int lane = threadIdx.x % 32, held = threadIdx.x / 8 * kHeld, first_column = split * kColumns;
  const int sequence = first_row / kTokens, skipped = kSnapshots ? p.accepted[sequence] - 1 : 0;
  const Slot* const slots = p.read_slots + (kSnapshots ? sequence * p.slots_stride : first_row);
  const int conv_slot = checked(p, slots[0]);
  const int slot = conv_slot < 0 || skipped < 0 ? -1 : checked(p, slots[skipped]);
  const auto for_each_token = [&](auto visit) {
    SD_UNROLL for (int turn = 0; turn < kTurns; ++turn)
      if (const int t = turn * kWarps + threadIdx.x / 32; t < kTokens) visit(turn, t);
  };
  const auto for_each_column = [&](auto visit) {
    SD_UNROLL for (int i = 0; i < kOutputs; ++i)
      if (i * 32 + lane < kColumns) visit(i, i * 32 + lane);
  };
  const auto out = [&](int t, int column) -> Element& {
    return p.out[(first_row + t) * p.out_stride + head * kValueDim + first_column + column];
  };

  using OwnConv = Conv<kColumns>;
  OwnConv conv(p, head / kGroup, head * kValueDim + first_column);
  const ALog a_log = p.a_log[head];
  const DtBias dt_bias = p.dt_bias[head];
  NormWeight norm_weight[kOutputs];
  for_each_column([&](int i, int column) { norm_weight[i] = p.norm_weight[first_column + column]; });
  StateTile state;
  if (slot >= 0) conv.read_history(p, conv_slot, skipped), state.read(p, slot, head, first_column + held);
  if (kSplits > 1) cluster_wait();  // every block has started its barrier
  wait_for_producer();
  if (slot < 0)
    return for_each_token(
        [&](int, int t) { for_each_column([&](int, int column) { out(t, column) = Element(0.f); }); });

  Element inputs[kTokens][OwnConv::kRounds], a[kTurns], b[kTurns], z[kTurns][kOutputs];
  SD_UNROLL for (int t = 0; t < kTokens; ++t) {
    conv.read_token(p, first_row + t);
    SD_UNROLL for (int r = 0; r < OwnConv::kRounds; ++r) inputs[t][r] = conv.x[r];
  }
  for_each_token([&](int turn, int t) {
    a[turn] = p.a[(first_row + t) * p.a_stride + gate_of(head)],
    b[turn] = p.b[(first_row + t) * p.b_stride + gate_of(head)];
    for_each_column([&](int i, int column) {
      z[turn][i] = p.z[(first_row + t) * p.z_stride + z_of(head * kValueDim) + first_column + column];
    });
  });
  const auto writes = [&](int r) {
    const int i = r * kThreads + threadIdx.x;
    return i < OwnConv::kChannels && (i >= 2 * kKeyDim || (head % kGroup == 0 && split == 0));
  };
  const OwnConv before = conv;
  SD_UNROLL for (int t = 0; t < kTokens; ++t) {
    SD_UNROLL for (int r = 0; r < OwnConv::kRounds; ++r) {
      conv.x[r] = inputs[t][r];
      if (!kSnapshots && writes(r)) p.inputs[(first_row + t) * channels + conv.channel[r]] = inputs[t][r];
    }
    conv.apply(shared.mixed[t]), conv.shift();
  }
  __syncthreads();
  if (kSnapshots && kCluster > 1) cluster_arrive();  // the block has read the conv state, and has used it
  for_each_token([&](int turn, int t) {
    const auto scales = KeyScales::of(p, shared.mixed[t]);
    if (lane == 0)
      shared.scales[t] = scales, shared.decays[t] = decay_of(a_log, dt_bias, a[turn]),
      shared.betas[t] = sigmoid(float(b[turn]));
  });
  __syncthreads();
  if constexpr (kSnapshots) {
    if (kCluster > 1) cluster_wait();
    constexpr int kKept = kConvWidth - 2;  // old inputs, which the next step needs if it accepts one token
    SD_UNROLL for (int r = 0; r < OwnConv::kRounds; ++r) {
      if (!writes(r)) continue;
      SD_UNROLL for (int t = 0; t < kKept; ++t) *conv.history(p, conv_slot, r, t) = before.window[r][t + 1];
      SD_UNROLL for (int t = 0; t < kTokens; ++t)
        *conv.history(p, conv_slot, r, kKept + t) = History(float(inputs[t][r]));
    }
  }

  SD_NO_UNROLL for (int t = 0; t < kTokens; ++t) {
    const int snapshot = kSnapshots ? checked(p, slots[t]) : -1;
    float* const v = shared.mixed[t] + 2 * kKeyDim + held;
    float delta[kHeld], result;
    state.solve(shared.scales[t], shared.mixed[t], v, shared.decays[t], shared.betas[t], delta, result);
    state.update(shared.mixed[t] + kKeyDim, shared.decays[t], delta);
    if (snapshot >= 0) state.write(p, snapshot, head, first_column + held);
    __syncwarp();
    SD_UNROLL for (int c = 0; c < kHeld; ++c) {
      if (lane % 8 == c) v[c] = result;
      // Picked by the lane, `delta` would go to local memory.
      if (lane % 8 == 0) shared.deltas[t][held + c] = delta[c];
    }
  }
  __syncthreads();

  for_each_token([&](int, int t) {
    float squares = 0;
    for_each_column([&](int, int column) {
      squares += shared.mixed[t][2 * kKeyDim + column] * shared.mixed[t][2 * kKeyDim + column];
    });
    squares = lane_sum(squares);
    if (lane < kSplits) {
      if constexpr (kSplits > 1)
        send(blockIdx.x % kCluster - split + lane, &shared.squares[t][split], squares, shared.squares_in);
      else shared.squares[t][0] = squares;
    }
    if (kSnapshots) return;
    float* const step = p.steps + ((first_row + t) * heads + head) * kStepPitch;
    for_each_column(
        [&](int, int column) { step[kKeyDim + first_column + column] = shared.deltas[t][column]; });
    if (split == 0 && lane == 0) step[kKeyDim + kValueDim] = shared.decays[t];
    for (int i = split * 32 + lane; i < kKeyDim; i += kSplits * 32) step[i] = shared.mixed[t][kKeyDim + i];
  });
  if constexpr (kSplits > 1) shared.squares_in.wait(0);
  else __syncwarp();
  for_each_token([&](int turn, int t) {
    float total = 0;
    SD_UNROLL for (int i = 0; i < kSplits; ++i) total += shared.squares[t][i];
    const float scale = rsqrtf(total * (1.f / kValueDim) + p.eps);
    for_each_column([&](int i, int column) {
      out(t, column) = Element(shared.mixed[t][2 * kKeyDim + column] *
                            (scale * float(norm_weight[i]) * silu(float(z[turn][i]))));
    });
  });
}
