// What the skinny and split-K projections share: out = epilogue(norm(x) W^T + bias).
//
// W is up to four matrices, read where they lie, whose outputs stand side by side. A *tile* is kRows of their rows;
// when kGated, half are gate rows and half the matching up rows. A *panel* is 64 columns of a tile, of the tokens and
// of the norm's weight, in shared memory. A *plane* holds one warp group's FP32 sums for a tile; planes are added in
// index order, so a result never depends on timing.
//
// The norm costs no pass of its own: its weight multiplies the token fragments, the squares are summed by one more MMA,
// and 1 / rms scales the finished product.
//
// Assumes k % 8 == 0, and 16-byte alignment for the rows of x and W and for the norm's weight.
#pragma once

#include <common.cuh>

constexpr int kMaxParts = 4;

struct Params {
  const bf16* weight[kMaxParts];
  const bf16* bias[kMaxParts];  // null for a part without one
  const bf16* x;
  const bf16* norm;
  const bf16* residual;  // laid out as `out`, which it may be
  bf16* out;
  i64 x_stride, out_stride;
  int first_column[kMaxParts];  // where each part's outputs start
  int n, k;
  float eps;
};

constexpr int kHalves = kGated ? 2 : 1;
constexpr int kColumns = kRows / kHalves;  // outputs of a tile, for each token
constexpr int kTokenTiles = ceil_div(kTokens, 8);
constexpr int kPanelK = 64, kRowBytes = kPanelK * sizeof(bf16);
constexpr int kNormRow = kRows + kTokens;
constexpr int kPanelBytes = (kNormRow + kNorm) * kRowBytes;
constexpr int kPlanePitch = ceil_div(kRows - 3, 16) * 16 + 4;  // the sums, then the token's squares; no bank conflicts
constexpr int kPlaneFloats = kTokens * kPlanePitch;

// The 16-byte chunks of a row are swizzled, so that one chunk of eight neighbouring rows covers all the banks.
SD_INLINE char* panel_chunk(char* panel, int row, int chunk) { return panel + row * kRowBytes + ((chunk ^ row) & 7) * 16; }

// Of `parts`, the one behind an output column, advanced to that column's row. Null stays null.
SD_INLINE const bf16* locate(const Params& p, const bf16* const (&parts)[kMaxParts], int half, int column, int pitch) {
  const bf16* base = half ? parts[1] : parts[0];
  int row = column;
  SD_UNROLL for (int i = 1; i < (kGated ? 1 : kParts); ++i)
    if (column >= p.first_column[i]) base = parts[i], row = column - p.first_column[i];
  return kBias && !base ? nullptr : base + i64(row) * pitch;
}

// kTeam threads fill one panel, eight to a row. Columns past k become zeros; rows past n repeat the last one.
template <int kTeam>
struct PanelLoader {
  static constexpr int kRowsAtOnce = kTeam / 8, kCopies = ceil_div(kRows, kRowsAtOnce);
  const int first_row, chunk;
  const bf16* rows[kCopies];

  SD_INLINE explicit PanelLoader(int thread) : first_row(thread / 8), chunk(thread % 8) {}

  SD_INLINE void seek(const Params& p, int tile) {
    SD_UNROLL for (int i = 0; i < kCopies; ++i) {
      const int row = first_row + i * kRowsAtOnce, half = kGated && row >= kColumns;
      rows[i] = locate(p, p.weight, half, lesser(tile * kColumns + row - half * kColumns, p.n - 1), p.k);
    }
  }

  SD_INLINE void request_weights(const Params& p, char* panel, int index) const {
    const bool valid = index * kPanelK + chunk * 8 < p.k;
    const int column = valid ? index * kPanelK + chunk * 8 : 0;
    SD_UNROLL for (int i = 0; i < kCopies; ++i) {
      const int row = first_row + i * kRowsAtOnce;
      if ((i + 1) * kRowsAtOnce <= kRows || row < kRows)
        copy_async(panel_chunk(panel, row, chunk), rows[i] + column, valid);
    }
    if (kNorm && first_row == 0) copy_async(panel_chunk(panel, kNormRow, chunk), p.norm + column, valid);
  }

  SD_INLINE void request_tokens(const Params& p, char* panel, int index) const {
    const bool valid = index * kPanelK + chunk * 8 < p.k;
    const int column = valid ? index * kPanelK + chunk * 8 : 0;
    SD_UNROLL for (int i = 0; i < ceil_div(kTokens, kRowsAtOnce); ++i) {
      const int token = first_row + i * kRowsAtOnce;
      if ((i + 1) * kRowsAtOnce <= kTokens || token < kTokens)
        copy_async(panel_chunk(panel, kRows + token, chunk), p.x + token * p.x_stride + column, valid);
    }
  }
};

// One warp's sums for 16 kRowTiles rows and every token. kRowWarps warps cover the tile and share out the squares.
// Weights are the MMA's 16-row operand. Where rows or tokens run out, lanes read the last one again and drop the result.
template <int kRowTiles, int kRowWarps>
struct Accumulator {
  const int row_warp, lane;
  float sums[kRowTiles][kTokenTiles][4] = {};
  float squares[ceil_div(kTokenTiles, kRowWarps)][4] = {};

  SD_INLINE Accumulator(int row_warp, int lane) : row_warp(row_warp), lane(lane) {}

  SD_INLINE void add(char* panel) {
    SD_UNROLL for (int chunk = 0; chunk < 8; chunk += 4) {
      u32 w[kRowTiles][2][4], scale[4];
      SD_UNROLL for (int r = 0; r < kRowTiles; ++r) {
        const int row = lesser(lane % 16, kRows - 16 * r - 1);
        char* const rows = panel + (row_warp * kRowTiles + r) * 16 * kRowBytes;
        SD_UNROLL for (int i = 0; i < 2; ++i) load_matrices(w[r][i], panel_chunk(rows, row, chunk + 2 * i + lane / 16));
      }
      if (kNorm) load_matrices(scale, panel_chunk(panel, kNormRow, chunk + lane / 8));
      SD_UNROLL for (int t = 0; t < kTokenTiles; ++t) {
        u32 x[4];
        load_matrices(x, panel_chunk(panel + t * 8 * kRowBytes, kRows + lesser(lane % 8, kTokens - 8 * t - 1), chunk + lane / 8));
        if (kNorm) {
          if (t % kRowWarps == row_warp) {
            mma(squares[t / kRowWarps], {x[0], x[0], x[1], x[1]}, x[0], x[1]);
            mma(squares[t / kRowWarps], {x[2], x[2], x[3], x[3]}, x[2], x[3]);
          }
          // x w + x rounds once, so an offset too small to show in a BF16 (1 + w) still counts.
          SD_UNROLL for (int i = 0; i < 4; ++i) x[i] = fma_bf16x2(x[i], scale[i], kNormOffset ? x[i] : 0u);
        }
        SD_UNROLL for (int i = 0; i < 2; ++i)
          SD_UNROLL for (int r = 0; r < kRowTiles; ++r) mma(sums[r][t], w[r][i], x[2 * i], x[2 * i + 1]);
      }
    }
  }

  SD_INLINE void write(float* plane) const {
    SD_UNROLL for (int t = 0; t < kTokenTiles; ++t) {
      SD_UNROLL for (int i = 0; i < 4; ++i) {
        const int token = t * 8 + lane % 4 * 2 + i % 2;
        SD_UNROLL for (int r = 0; r < kRowTiles; ++r) {
          const int row = (row_warp * kRowTiles + r) * 16 + i / 2 * 8 + lane / 4;
          if (token < kTokens && row < kRows) plane[token * kPlanePitch + row] = sums[r][t][i];
        }
        const bool on_diagonal = i < 2 && token == t * 8 + lane / 4;
        if (kNorm && t % kRowWarps == row_warp && on_diagonal && token < kTokens)
          plane[token * kPlanePitch + kRows] = squares[t / kRowWarps][i];
      }
    }
  }
};

// kTeam threads finish a tile, kWidth neighbouring outputs at a time. Bias and residual are fetched on construction,
// before the product, so that their latency is not added to the kernel's.
template <int kTeam>
struct Epilogue {
  static constexpr int kPerToken = kColumns / kWidth, kRounds = ceil_div(kTokens * kPerToken, kTeam);
  static_assert(kColumns % kWidth == 0);
  const int tile, thread;
  Vector<bf16, kWidth> residual[kRounds], bias[kRounds][kHalves];

  template <typename Visit>
  SD_INLINE void for_each_output(const Params& p, Visit visit) const {
    SD_UNROLL for (int round = 0; round < kRounds; ++round) {
      const int index = round * kTeam + thread, token = index / kPerToken, offset = index % kPerToken * kWidth;
      if (token < kTokens && tile * kColumns + offset < p.n) visit(round, token, offset, tile * kColumns + offset);
    }
  }

  SD_INLINE Epilogue(const Params& p, int tile, int thread) : tile(tile), thread(thread) {
    for_each_output(p, [&](int round, int token, int, int column) {
      if (kResidual) residual[round] = load<kWidth>(p.residual + token * p.out_stride + column);
      SD_UNROLL for (int half = 0; half < (kBias ? kHalves : 0); ++half) {
        const bf16* from = locate(p, p.bias, half, column, 1);
        bias[round][half] = from ? load<kWidth>(from) : Vector<bf16, kWidth>{};
      }
    });
  }

  // `plane(i)` is the address of plane i of kPlanes.
  template <int kPlanes, typename Plane>
  SD_INLINE void finish(const Params& p, Plane plane) const {
    for_each_output(p, [&](int round, int token, int offset, int column) {
      float sum[kHalves][kWidth] = {}, squares = 0;
      SD_UNROLL for (int i = 0; i < kPlanes; ++i) {
        const float* row = plane(i) + token * kPlanePitch;
        if (kNorm) squares += row[kRows];
        SD_UNROLL for (int half = 0; half < kHalves; ++half) {
          const auto part = load<kWidth>(row + half * kColumns + offset);
          SD_UNROLL for (int j = 0; j < kWidth; ++j) sum[half][j] += part.at[j];
        }
      }
      const float scale = kNorm ? rsqrtf(__fdividef(squares, float(p.k)) + p.eps) : 1.f;
      Vector<bf16, kWidth> result;
      SD_UNROLL for (int j = 0; j < kWidth; ++j) {
        const auto product = [&](int half) { return sum[half][j] * scale + (kBias ? float(bias[round][half].at[j]) : 0.f); };
        const float value = kGated ? silu(product(0)) * product(kHalves - 1) : product(0);
        result.at[j] = bf16(kResidual ? value + float(residual[round].at[j]) : value);
      }
      store(p.out + token * p.out_stride + column, result);
    });
  }
};
