// GDN state in registers. A thread holds kHeld columns by an eighth of the keys, whichever axis is
// contiguous.
#pragma once

#include <gdn/gdn.cuh>

// The part of one head's state that a thread holds.
struct StateTile {
  float at[kHeld][kKeys];

  // Calls move(place, cell) for each run of kRun neighbours in memory, where cell(j) is the register of its
  // j-th.
  template <typename Move>
  SD_INLINE void for_each_run(const Operands& p, int slot, int head, int column, Move move) {
    State* const start = p.state + slot * p.state_slot_stride + head * p.state_head_stride;
    SD_UNROLL for (int c = 0; c < kHeld; c += kKeyMajor ? kRun : 1) {
      SD_UNROLL for (int i = 0; i < kKeys; i += kKeyMajor ? 1 : kRun) {
        const i64 offset = kKeyMajor ? key_of(i) * p.state_row_stride + column + c
                                     : (column + c) * p.state_row_stride + key_of(i);
        move(start + offset, [&](int j) -> float& { return kKeyMajor ? at[c + j][i] : at[c][i + j]; });
      }
    }
  }

  SD_INLINE void read(const Operands& p, int slot, int head, int column) {
    for_each_run(p, slot, head, column, [&](const State* from, auto cell) {
      const auto run = load<kRun>(from);
      SD_UNROLL for (int j = 0; j < kRun; ++j) cell(j) = float(run.at[j]);
    });
  }

  // `qk` is a token's q, then its k. Sets the factors of k in the new state, and for lane c of a group the
  // output of column c.
  // Gives the sum of the outputs' squares.
  SD_INLINE float solve(const KeyScales& scales, const float* qk, const float* v, float decay, float beta,
                        float (&delta)[kHeld], float& result) const {
    float sk[kHeld] = {}, sq[kHeld] = {}, squares = 0;
    SD_UNROLL for (int i = 0; i < kKeys; i += kWidth) {
      const auto q = load<kWidth>(qk + key_of(i)), k = load<kWidth>(qk + kKeyDim + key_of(i));
      SD_UNROLL for (int j = 0; j < kWidth; ++j) SD_UNROLL for (int c = 0; c < kHeld; ++c) sk[c] +=
          at[c][i + j] * k.at[j],
          sq[c] += at[c][i + j] * q.at[j];
    }
    result = 0;
    SD_UNROLL for (int c = 0; c < kHeld; ++c) {
      const float o = scales.solve(decay, beta, v[c], sk[c], sq[c], delta[c]);
      squares += o * o;
      if (threadIdx.x % 8 == c) result = o;
    }
    return squares;
  }

  SD_INLINE void update(const float* keys, float decay, const float (&delta)[kHeld]) {
    SD_UNROLL for (int i = 0; i < kKeys; i += kWidth) {
      const auto k = load<kWidth>(keys + key_of(i));
      SD_UNROLL for (int j = 0; j < kWidth; ++j)
        SD_UNROLL for (int c = 0; c < kHeld; ++c) at[c][i + j] = decay * at[c][i + j] + k.at[j] * delta[c];
    }
  }

  SD_INLINE void write(const Operands& p, int slot, int head, int column) {
    for_each_run(p, slot, head, column, [&](auto* to, auto cell) {
      Vector<State, kRun> run;
      SD_UNROLL for (int j = 0; j < kRun; ++j) run.at[j] = State(cell(j));
      if constexpr (sizeof *to * kRun == 16) store_once(to, run.at);
      else store(to, run);
    });
  }
};
