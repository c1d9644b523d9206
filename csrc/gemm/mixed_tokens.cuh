// The *stagers* of mixed.cuh. They prepare each stage's tokens once, in place: they apply the norm's weight,
// add up the squares, and put the columns in the order in which the format expands them. Chunk 4 step + j of
// a prepared token holds pair j of each of the four lanes, which is the MMA's own order.
#pragma once

#include <gemm/mixed_ring.cuh>

// A stage has a row for each panel and token. In a round a warp takes two of them, and a lane one chunk.
struct Stager {
  static constexpr int kAll = kDepth * kTokenRows, kRounds = ceil_div(kAll, 2 * kStagers), kAtOnce = 4;
  // After so many rounds, a lane's places are those of eight rows before.
  static constexpr int kPeriod = kTokenRows % 8 ? kRounds : 4 / kStagers;
  static_assert(4 % kStagers == 0);
  const u32 warp, lane;
  const Weighting weighting;
  int from[kPeriod], to[kPeriod];
  float squares[kRounds] = {};

  SD_INLINE Stager(u32 warp, u32 lane, Weighting weighting)
      : warp(warp % kStagers), lane(lane % 32), weighting(weighting) {
    SD_UNROLL for (int round = 0; round < kPeriod; ++round) {
      from[round] = pinned(chunk_at(row_of(round, lane / 16), chunk()));
      to[round] = pinned(chunk_at(row_of(round, lane / 4 % 2), lane % 4 * 4 + lane / 8));
    }
  }

  SD_INLINE int chunk() const { return Weights::chunk_of(lane / 4 % 4, lane % 4); }
  SD_INLINE u32 row_of(int round, u32 which) const { return 2 * (round * kStagers + warp) + which; }
  SD_INLINE bool takes(int round) const {
    return 2 * (round + 1) * kStagers <= kAll || (round < kRounds && row_of(round, 0) < kAll);
  }
  static SD_INLINE int chunk_at(u32 row, int chunk) {
    const u32 own = lesser(row, kAll - 1);
    return token_at(own / kTokenRows, own % kTokenRows, chunk);
  }
  static SD_INLINE char* place(char* stage, const int (&places)[kPeriod], int round) {
    return stage + places[round % kPeriod] + (chunk_at(round / kPeriod * 8, 0) - kTokensAt);
  }

  SD_INLINE void prepare(char* stage) {
    SD_UNROLL for (int first = 0; first < kRounds; first += kAtOnce) {
      u32 x[kAtOnce][4], scale[kAtOnce][4];
      SD_UNROLL for (int i = 0; i < kAtOnce; ++i) {
        if (!takes(first + i)) continue;
        const u32 row = kTokenRows % 8 ? row_of(first + i, lane / 16) : 2 * kStagers * (first + i);
        const int byte = lesser(row / kTokenRows, kDepth - 1) * kInputBytes + chunk() * 16;
        load_pairs(x[i], place(stage, from, first + i));
        if (kNorm) load_pairs(scale[i], stage + place_in_lines<128, 1>(kNormAt, 0, byte));
      }
      SD_UNROLL for (int i = 0; i < kAtOnce; ++i) {
        if (!takes(first + i)) continue;
        SD_UNROLL for (int j = 0; j < 4 * kNorm; ++j) {
          SD_UNROLL for (int half = 0; half < 2; ++half)
            squares[first + i] += of_pair(x[i][j], half) * of_pair(x[i][j], half);
          x[i][j] = weighting(x[i][j], scale[i][j]);
        }
        if (Weights::kInterleaved) interleave(x[i]);
        store_matrices(place(stage, to, first + i), x[i]);
      }
    }
  }

  SD_INLINE void write_squares(Signals& signals) const {
    SD_UNROLL for (int round = 0; round < kRounds; ++round) {
      const float total = lane_sum<1, 16>(squares[round]);
      if (const int row = row_of(round, lane / 16); lane % 16 == 0 && row < kAll)
        signals.squares[row / kTokenRows][row % kTokenRows] = total;
    }
  }
};

template <bool kForWgmma>
SD_INLINE void prepare_tokens(Walk& walk, Stager stager) {
  walk.for_each_tile([&](Span, int turn) {
    walk.for_each_stage([&](int along_k) {
      walk.signals.tokens_in[walk.slot].wait(walk.phase);
      stager.prepare(walk.stage());
      if (kNorm && turn == 0 && along_k + 1 == walk.end) stager.write_squares(walk.signals);
      if (kForWgmma) publish_to_engines();
      walk.signals.ready[walk.slot].arrive();
    });
  });
}
