// What the GDN kernels share. Each does one token of Gated DeltaNet: conv update, SiLU, L2 norm, gates, delta
// rule and gated RMSNorm.
//
// With S' = decay S + k delta^T, the output S'^T q is decay S^T q + (k . q) delta. So one pass over the state
// gives both products, and the L2 norms are scalars applied afterwards. Eight neighbouring lanes share a
// column of the state.
//
// A row whose read slot is outside the pool gives zeros. A write slot outside the pool means no write.
// Unless kEarly, the graph is a host's, and the release comes after the wait, as in projection.cuh.
#pragma once

#include <common/common.cuh>

struct Operands {
  const Element *qkv, *a, *b, *z;
  const ALog* a_log;
  const DtBias* dt_bias;
  const ConvWeight *conv_weight, *conv_bias;  // the bias may be null
  const NormWeight* norm_weight;
  const Slot *read_slots, *write_slots;
  State* state;
  History* history;
  Element* out;
  i64 qkv_stride, a_stride, b_stride, z_stride, out_stride;
  i64 state_slot_stride, state_head_stride, state_row_stride;
  i64 history_slot_stride, history_channel_stride, history_time_stride;
  int rows, first_slot, slots, key_heads;
  float scale, eps;
};

constexpr int kKeys = kKeyDim / 8;  // that a lane holds, in runs of kWidth
static_assert(kThreads % 32 == 0 && kKeys % kWidth == 0);

SD_INLINE int key_of(int i) { return (i / kWidth * 8 + threadIdx.x % 8) * kWidth + i % kWidth; }

// Where a token's inputs lie in their rows. When kInterleaved, each key head has its q, k, v and z side by
// side, and in another row its b and a; the pointers are then those of the first key head.
constexpr int kKeyHeadPitch = 2 * kKeyDim + 2 * kGroup * kValueDim;

SD_INLINE int gate_of(int head) { return kInterleaved ? head / kGroup * kGroup + head : head; }
SD_INLINE int z_of(int value) {
  return kInterleaved ? value / (kGroup * kValueDim) * kKeyHeadPitch + value % (kGroup * kValueDim) : value;
}
SD_INLINE int input_of(const Operands& p, int channel) {
  if (!kInterleaved) return channel;
  const int keys = p.key_heads * kKeyDim, is_k = channel >= keys, key = channel - is_k * keys;
  return key < keys ? key / kKeyDim * kKeyHeadPitch + is_k * kKeyDim + key % kKeyDim
                    : 2 * kKeyDim + z_of(key - keys);
}

// -1 for a slot outside the pool.
SD_INLINE int checked(const Operands& p, i64 slot) {
  return slot >= p.first_slot && slot < p.slots ? int(slot) : -1;
}

SD_INLINE float decay_of(ALog a_log, DtBias dt_bias, Element a) {
  const float dt = float(a) + float(dt_bias);
  return expf(-expf(float(a_log)) * (fmaxf(dt, 0.f) + log1pf(expf(-fabsf(dt)))));
}

// The scalars that come from a token's q and k, given each lane's share of k . k, q . q and k . q.
struct KeyScales {
  float k, q, kq;

  SD_INLINE KeyScales(const Operands& p, float kk, float qq, float kq)
      : k(rsqrtf(lane_sum<1, 8>(kk) + 1e-6f)),
        q(rsqrtf(lane_sum<1, 8>(qq) + 1e-6f) * p.scale),
        kq(lane_sum<1, 8>(kq)) {}

  // From a token's q, then its k.
  static SD_INLINE KeyScales of(const Operands& p, const float* qk) {
    float kk = 0, qq = 0, kq = 0;
    SD_UNROLL for (int i = 0; i < kKeys; i += kWidth) {
      const auto q = load<kWidth>(qk + key_of(i)), k = load<kWidth>(qk + kKeyDim + key_of(i));
      SD_UNROLL for (int j = 0; j < kWidth; ++j) kk += k.at[j] * k.at[j], qq += q.at[j] * q.at[j],
          kq += k.at[j] * q.at[j];
    }
    return {p, kk, qq, kq};
  }

  // For one column, given each lane's share of S^T k and S^T q. Sets the factor of the raw k in S', and gives
  // the output.
  SD_INLINE float solve(float decay, float beta, float v, float sk, float sq, float& delta) const {
    delta = beta * (v - decay * k * lane_sum<1, 8>(sk)) * k;
    return (decay * lane_sum<1, 8>(sq) + kq * delta) * q;
  }
};

// A block's conv: one key head's q and k, then kValues of v from `first_value` on.
template <int kValues>
struct Conv {
  static constexpr int kChannels = 2 * kKeyDim + kValues, kRounds = ceil_div(kChannels, kThreads);
  static constexpr int kTaps = kConvWidth ? kConvWidth : 1;
  int channel[kRounds];
  ConvWeight taps[kRounds][kTaps], bias[kRounds];
  History window[kRounds][kTaps];
  Element x[kRounds];

  SD_INLINE Conv(const Operands& p, int key_head, int first_value) {
    SD_UNROLL for (int r = 0; r < kRounds; ++r) {
      const int i = lesser(r * kThreads + threadIdx.x, kChannels - 1);
      channel[r] = i < 2 * kKeyDim ? (i / kKeyDim * p.key_heads + key_head) * kKeyDim + i % kKeyDim
                                   : 2 * p.key_heads * kKeyDim + first_value + i - 2 * kKeyDim;
      SD_UNROLL for (int t = 0; t < kConvWidth; ++t) taps[r][t] = p.conv_weight[channel[r] * kConvWidth + t];
      bias[r] = p.conv_bias ? p.conv_bias[channel[r]] : ConvWeight{};
    }
  }

  // Calls visit(value, place in the conv state) for each old input. They start `skipped` columns on.
  template <typename Visit>
  SD_INLINE void for_each_old(const Operands& p, int slot, Visit visit, int skipped = 0) {
    SD_UNROLL for (int r = 0; r < kRounds; ++r) SD_UNROLL for (int t = 0; t < kConvWidth - 1; ++t)
        visit(window[r][t], history(p, slot, r, skipped + t + kHistory - (kConvWidth - 1)));
  }

  SD_INLINE void read_history(const Operands& p, int slot, int skipped = 0) {
    for_each_old(p, slot, [](History& value, const History* from) { value = *from; }, skipped);
  }

  SD_INLINE void read_token(const Operands& p, int row) {
    SD_UNROLL for (int r = 0; r < kRounds; ++r) x[r] = p.qkv[row * p.qkv_stride + input_of(p, channel[r])];
  }

  SD_INLINE void apply(float* mixed) {
    SD_UNROLL for (int r = 0; r < kRounds; ++r) {
      window[r][kTaps - 1] = History(float(x[r]));
      float sum = float(bias[r]);
      SD_UNROLL for (int t = 0; t < kConvWidth; ++t) sum += float(taps[r][t]) * float(window[r][t]);
      if (r * kThreads + threadIdx.x < kChannels)
        mixed[r * kThreads + threadIdx.x] = kConvWidth ? silu(sum) : float(x[r]);
    }
  }

  SD_INLINE void shift() {
    SD_UNROLL for (int r = 0; r < kRounds; ++r)
      SD_UNROLL for (int t = 1; t < kTaps; ++t) window[r][t - 1] = window[r][t];
  }

  SD_INLINE void write_history(const Operands& p, int slot, bool owns_key_head) const {
    SD_UNROLL for (int r = 0; r < kRounds; ++r) {
      const int i = r * kThreads + threadIdx.x;
      if (i < kChannels && (owns_key_head || i >= 2 * kKeyDim))
        SD_UNROLL for (int t = 0; t < kHistory; ++t) * history(p, slot, r, t) =
            window[r][t + kConvWidth - kHistory];
    }
  }

  SD_INLINE History* history(const Operands& p, int slot, int r, int t) const {
    return p.history + slot * p.history_slot_stride + channel[r] * p.history_channel_stride +
           t * p.history_time_stride;
  }
};
