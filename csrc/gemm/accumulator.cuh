// The product of a panel, on warp-level MMA.
#pragma once

#include <gemm/projection.cuh>

constexpr int kTokenTiles = ceil_div(kTokens, 8);

// One warp's sums for 16 kRowTiles rows and every token. kRowWarps warps cover the tile and share out the
// squares.
// Weights are the MMA's 16-row operand. Where rows or tokens run out, lanes read the last one again and drop
// the result.
template <int kRowTiles, int kRowWarps>
struct Accumulator {
  static constexpr int kWarpRows = kRows / kRowWarps;  // on quantized weights, any multiple of 8
  const int row_warp, lane;
  const Weighting weighting;
  float sums[kRowTiles][kTokenTiles][4] = {};
  float squares[ceil_div(kTokenTiles, kRowWarps)][4] = {};

  SD_INLINE Accumulator(int row_warp, int lane, Weighting weighting = {})
      : row_warp(row_warp), lane(lane), weighting(weighting) {}

  // Whether this warp adds up the squares of token tile t.
  SD_INLINE bool has_squares(int t) const { return kNorm && t % kRowWarps == row_warp; }

  // The MMA's other operand for token tile t and 32 columns, times `scale` from the norm's weight. Adds up
  // its squares.
  template <typename Panel>
  SD_INLINE void take_tokens(u32 (&x)[4], Panel panel, int t, int chunk, const u32 (&scale)[4]) {
    load_matrices(x, panel.tokens(t * 8, lesser(lane % 8, kTokens - 8 * t - 1), chunk + lane / 8));
    if (!kNorm) return;
    if (has_squares(t)) {
      mma(squares[t / kRowWarps], {x[0], x[0], x[1], x[1]}, x[0], x[1]);
      mma(squares[t / kRowWarps], {x[2], x[2], x[3], x[3]}, x[2], x[3]);
    }
    SD_UNROLL for (int i = 0; i < 4; ++i) x[i] = weighting(x[i], scale[i]);
  }

  template <typename Panel>
  SD_INLINE void add(Panel panel) {
    SD_UNROLL for (int chunk = 0; chunk < 8; chunk += 4) {
      u32 w[kRowTiles][2][4], scale[4];
      SD_UNROLL for (int r = 0; r < kRowTiles; ++r) {
        const int first = (row_warp * kRowTiles + r) * 16, row = lesser(lane % 16, kRows - 16 * r - 1);
        SD_UNROLL for (int i = 0; i < 2; ++i)
          Panel::Format::fragment(w[r][i], panel, first, row, chunk + 2 * i, lane);
      }
      if (kNorm) load_matrices(scale, panel.norm(chunk + lane / 8));
      SD_UNROLL for (int t = 0; t < kTokenTiles; ++t) {
        u32 x[4];
        take_tokens(x, panel, t, chunk, scale);
        SD_UNROLL for (int i = 0; i < 2; ++i)
          SD_UNROLL for (int r = 0; r < kRowTiles; ++r) mma(sums[r][t], w[r][i], x[2 * i], x[2 * i + 1]);
      }
    }
  }

  // Calls visit(token, token % 2, row, sum) for each sum that this lane holds. The second is a constant.
  template <typename Visit>
  SD_INLINE void for_each_sum(Visit visit) {
    SD_UNROLL for (int t = 0; t < kTokenTiles; ++t) {
      SD_UNROLL for (int i = 0; i < 4; ++i) {
        SD_UNROLL for (int r = 0; r < kRowTiles; ++r) {
          const int token = t * 8 + lane % 4 * 2 + i % 2, first = r * 16 + i / 2 * 8;
          const int row = row_warp * kWarpRows + first + lane / 4;
          if (token < kTokens && first < kWarpRows && row < kRows) visit(token, i % 2, row, sums[r][t][i]);
        }
      }
    }
  }

  SD_INLINE void write_sums(float* plane) {
    for_each_sum(
        [&](int token, int, int row, float sum) { plane[token * kPlanePitch + row] = sum * weighting.undo; });
  }

  SD_INLINE void write(float* plane) {
    write_sums(plane);
    SD_UNROLL for (int t = 0; t < kTokenTiles; ++t) {
      SD_UNROLL for (int i = 0; i < 2; ++i) {
        const int token = t * 8 + lane % 4 * 2 + i;
        const bool on_diagonal = token == t * 8 + lane / 4;
        if (has_squares(t) && on_diagonal && token < kTokens)
          plane[token * kPlanePitch + kRows] = squares[t / kRowWarps][i];
      }
    }
  }
};
