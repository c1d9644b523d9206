// One token of Gated DeltaNet: conv update, SiLU, L2 norm, gates, delta rule and gated RMSNorm.
//
// One cluster owns a sequence's key head, and so the conv state that its kGroup value heads share. A block takes 1 /
// kSplits of the columns of one value head. Without clusters, one block takes all the heads in turn (kHeads == kGroup).
// A thread holds kHeld columns by an eighth of the keys of the state in registers, whichever axis is contiguous.
//
// With S' = decay S + k delta^T, the output S'^T q is decay S^T q + (k . q) delta. So one pass over the state gives
// both products, and the L2 norms are scalars applied afterwards.
//
// Before the PDL wait: the small weights; if kEarly, also the slots and both states, which no earlier node may write.
// A row whose read slot is outside the pool gives zeros. A write slot outside the pool means no write.
#include <common.cuh>

struct Params {
  const bf16 *qkv, *a, *b, *z;
  const ALog* a_log;
  const DtBias* dt_bias;
  const ConvWeight *conv_weight, *conv_bias;  // the bias may be null
  const NormWeight* norm_weight;
  const Slot *read_slots, *write_slots;
  State* state;
  History* history;
  bf16* out;
  i64 qkv_stride, a_stride, b_stride, z_stride, out_stride;
  i64 state_slot_stride, state_head_stride, state_row_stride;
  i64 history_slot_stride, history_channel_stride, history_time_stride;
  int slots, key_heads;
  float scale, eps;
};

constexpr int kCluster = kGroup / kHeads * kSplits, kWarps = kThreads / 32;
constexpr int kColumns = kValueDim / kSplits, kKeys = kKeyDim / 8;
constexpr int kChannels = 2 * kKeyDim + kHeads * kColumns;  // the q, k and v that a block convolves
constexpr int kRounds = ceil_div(kChannels, kThreads);
constexpr int kTaps = kConvWidth ? kConvWidth : 1;
static_assert(kThreads * kHeld == kColumns * 8 && kThreads % 32 == 0 && kKeys % kWidth == 0);
static_assert(kHeads == 1 || kCluster == 1);

struct Shared {
  float mixed[kChannels];
  float squares[kHeads][kSplits * kWarps];
};
static_assert(sizeof(Shared) == kSharedBytes);

// The part of one head's state that a thread holds.
struct StateTile {
  float at[kHeld][kKeys];

  static SD_INLINE int key(int i) { return (i / kWidth * 8 + threadIdx.x % 8) * kWidth + i % kWidth; }

  // Calls move(offset, cell) for each run of kRun neighbours in memory, where cell(j) is the register of its j-th.
  template <typename Move>
  SD_INLINE void for_each_run(const Params& p, int column, Move move) {
    SD_UNROLL for (int c = 0; c < kHeld; c += kKeyMajor ? kRun : 1) {
      SD_UNROLL for (int i = 0; i < kKeys; i += kKeyMajor ? 1 : kRun) {
        const i64 offset = kKeyMajor ? key(i) * p.state_row_stride + column + c : (column + c) * p.state_row_stride + key(i);
        move(offset, [&](int j) -> float& { return kKeyMajor ? at[c + j][i] : at[c][i + j]; });
      }
    }
  }

  SD_INLINE void read(const Params& p, i64 slot, int head, int column) {
    const State* from = p.state + slot * p.state_slot_stride + head * p.state_head_stride;
    for_each_run(p, column, [&](i64 offset, auto cell) {
      const auto run = load<kRun>(from + offset);
      SD_UNROLL for (int j = 0; j < kRun; ++j) cell(j) = float(run.at[j]);
    });
  }

  SD_INLINE void write(const Params& p, i64 slot, int head, int column) {
    State* to = p.state + slot * p.state_slot_stride + head * p.state_head_stride;
    for_each_run(p, column, [&](i64 offset, auto cell) {
      Vector<State, kRun> run;
      SD_UNROLL for (int j = 0; j < kRun; ++j) run.at[j] = State(cell(j));
      store(to + offset, run);
    });
  }
};

// The channel of the packed q, k, v behind entry i of Shared::mixed.
SD_INLINE int channel_of(const Params& p, int i, int key_head, int first_value) {
  if (i < 2 * kKeyDim) return (i / kKeyDim * p.key_heads + key_head) * kKeyDim + i % kKeyDim;
  return 2 * p.key_heads * kKeyDim + first_value + i - 2 * kKeyDim;
}

extern "C" __global__ void __launch_bounds__(kThreads, kBlocksPerSm) sd_gdn_decode(const __grid_constant__ Params p) {
  release_dependents();
  if (kSplits > 1) cluster_arrive_relaxed();
  Shared& shared = *reinterpret_cast<Shared*>(shared_memory());
  const int rank = blockIdx.x % kCluster, split = rank % kSplits, lane = threadIdx.x % 32;
  const int key_head = blockIdx.x / kCluster % p.key_heads, row = blockIdx.x / kCluster / p.key_heads;
  const int first_head = key_head * kGroup + rank / kSplits;
  const int held = threadIdx.x / 8 * kHeld, column = split * kColumns + held;
  const bool emits = lane % 8 < kHeld;  // each of a column group's first lanes finishes one of its columns
  const int emitted = column + (emits ? lane % 8 : 0);

  int channel[kRounds];
  ConvWeight taps[kRounds][kTaps], conv_bias[kRounds];
  SD_UNROLL for (int r = 0; r < kRounds; ++r) {
    const int i = lesser(r * kThreads + threadIdx.x, kChannels - 1);
    channel[r] = channel_of(p, i, key_head, first_head * kValueDim + split * kColumns);
    SD_UNROLL for (int t = 0; t < kConvWidth; ++t) taps[r][t] = p.conv_weight[channel[r] * kConvWidth + t];
    conv_bias[r] = p.conv_bias ? p.conv_bias[channel[r]] : ConvWeight{};
  }
  ALog a_log = p.a_log[first_head];
  DtBias dt_bias = p.dt_bias[first_head];
  const NormWeight norm_weight = kNorm ? p.norm_weight[emitted] : NormWeight{};
  if (kSplits > 1) cluster_wait();  // every block has started, so its shared memory may be written

  if (!kEarly) wait_for_producer();
  const i64 read_slot = p.read_slots[row], write_slot = p.write_slots[row];
  const bool live = read_slot >= 0 && read_slot < p.slots, writes = write_slot >= 0 && write_slot < p.slots;
  const auto history = [&](i64 slot, int r, int t) {
    return p.history + slot * p.history_slot_stride + channel[r] * p.history_channel_stride + t * p.history_time_stride;
  };
  History window[kRounds][kTaps];
  StateTile state;
  if (live) {
    SD_UNROLL for (int r = 0; r < kRounds; ++r)
      SD_UNROLL for (int t = 0; t < kConvWidth - 1; ++t) window[r][t] = *history(read_slot, r, t + kHistory - (kConvWidth - 1));
    state.read(p, read_slot, first_head, column);
  }
  if (kEarly) wait_for_producer();

  bf16* const out = p.out + row * p.out_stride + emitted;
  if (!live) {
    for (int h = 0; h < kHeads && emits; ++h) out[(first_head + h) * kValueDim] = bf16(0.f);
    return;
  }
  bf16 x[kRounds], a, b, z;
  const auto read_gates = [&](int head) {
    a = p.a[row * p.a_stride + head], b = p.b[row * p.b_stride + head];
    if (kNorm) z = p.z[row * p.z_stride + head * kValueDim + emitted];
  };
  SD_UNROLL for (int r = 0; r < kRounds; ++r) x[r] = p.qkv[row * p.qkv_stride + channel[r]];
  read_gates(first_head);
  SD_UNROLL for (int r = 0; r < kRounds; ++r) {
    window[r][kTaps - 1] = History(float(x[r]));
    float sum = float(conv_bias[r]);
    SD_UNROLL for (int t = 0; t < kConvWidth; ++t) sum += float(taps[r][t]) * float(window[r][t]);
    if (r * kThreads + threadIdx.x < kChannels) shared.mixed[r * kThreads + threadIdx.x] = kConvWidth ? silu(sum) : float(x[r]);
  }
  __syncthreads();

  SD_NO_UNROLL for (int h = 0; h < kHeads; ++h) {
    const int head = first_head + h;
    if (h > 0) {
      state.read(p, read_slot, head, column);
      read_gates(head);
      a_log = p.a_log[head], dt_bias = p.dt_bias[head];
    }
    const float dt = float(a) + float(dt_bias);
    const float decay = expf(-expf(float(a_log)) * (fmaxf(dt, 0.f) + log1pf(expf(-fabsf(dt)))));
    const float beta = sigmoid(float(b));

    float kk = 0, qq = 0, kq = 0, sk[kHeld] = {}, sq[kHeld] = {};
    SD_UNROLL for (int i = 0; i < kKeys; i += kWidth) {
      const auto q = load<kWidth>(shared.mixed + state.key(i)), k = load<kWidth>(shared.mixed + kKeyDim + state.key(i));
      SD_UNROLL for (int j = 0; j < kWidth; ++j) {
        kk += k.at[j] * k.at[j], qq += q.at[j] * q.at[j], kq += k.at[j] * q.at[j];
        SD_UNROLL for (int c = 0; c < kHeld; ++c) sk[c] += state.at[c][i + j] * k.at[j], sq[c] += state.at[c][i + j] * q.at[j];
      }
    }
    const float k_scale = rsqrtf(lane_sum<1, 8>(kk) + 1e-6f), q_scale = rsqrtf(lane_sum<1, 8>(qq) + 1e-6f) * p.scale;
    kq = lane_sum<1, 8>(kq);
    float delta[kHeld], result = 0, squares = 0;
    SD_UNROLL for (int c = 0; c < kHeld; ++c) {
      const float v = shared.mixed[2 * kKeyDim + h * kColumns + held + c];
      delta[c] = beta * (v - decay * k_scale * lane_sum<1, 8>(sk[c])) * k_scale;
      const float o = (decay * lane_sum<1, 8>(sq[c]) + kq * delta[c]) * q_scale;
      squares += o * o;
      if (lane % 8 == c) result = o;
    }
    if (kNorm) {
      squares = lane_sum<8, 32>(squares);
      float* const mine = &shared.squares[h][split * kWarps + threadIdx.x / 32];
      if (lane < kSplits) *(kSplits > 1 ? in_block(rank - split + lane, mine) : mine) = squares;
    }

    // One barrier serves the norm, and shows that the whole cluster has read the conv state. The stores go inside it.
    if (kCluster > 1) cluster_arrive();
    if (writes) {
      SD_UNROLL for (int i = 0; i < kKeys; i += kWidth) {
        const auto k = load<kWidth>(shared.mixed + kKeyDim + state.key(i));
        SD_UNROLL for (int j = 0; j < kWidth; ++j)
          SD_UNROLL for (int c = 0; c < kHeld; ++c) state.at[c][i + j] = decay * state.at[c][i + j] + k.at[j] * delta[c];
      }
      state.write(p, write_slot, head, column);
    }
    if (kCluster > 1) cluster_wait();
    else if (kNorm) __syncthreads();

    if (kNorm) {
      float total = 0;
      SD_UNROLL for (int i = 0; i < kSplits * kWarps; ++i) total += shared.squares[h][i];
      result *= rsqrtf(total * (1.f / kValueDim) + p.eps) * float(norm_weight) * silu(float(z));
    }
    if (emits) out[head * kValueDim] = bf16(result);
  }

  SD_UNROLL for (int r = 0; r < kRounds; ++r) {
    const int i = r * kThreads + threadIdx.x;
    if (writes && i < kChannels && (rank == 0 || i >= 2 * kKeyDim))
      SD_UNROLL for (int t = 0; t < kHistory; ++t) *history(write_slot, r, t) = window[r][t + kConvWidth - kHistory];
  }
}
