// The product on quantized weights, which are expanded in registers. The MMA multiplies exact small values,
// and FP32 factors scale its sums, so the answer is that of the dequantized weights.
//
// A panel has 128 columns, in four *steps* of 32. In a step each of a row's four lanes takes eight
// neighbouring columns, a *chunk*. Which ones is the format's choice: the tokens are read in the same order,
// so the sum is the same. A *stage* is kDepth panels that are requested together.
//
// A quantized format provides (int4.cuh is the model):
//
//   kBits, kScaleBytes     of a code, and of all of a stage's scales
//   kStepsAFactor          the steps whose sums share a factor
//   kOneFactor             whether a row has the same factor in all its panels
//   kInterleaved           whether pair j of a chunk is columns j and j + 4, and not 2 j and 2 j + 1
//   chunk_of(step, lane)   the chunk that one of the four lanes takes
//   swizzled(chunk, odd)   its place in an even or odd token's row, so that a step's cover all the banks
//   ScaleLoader<kTeam>     seeks a tile's rows, and requests their scales for a stage
//   Eight                  a lane's share of eight rows of a panel that has landed: `expand` and `factor`
//
// A kernel shows it a warp's rows of such a panel, in eights, as an object with
//
//   words(to, eight)            a word from each of a row's first four 16 bytes, for each of its lanes
//   sixteen(to, eight, half)    one of a row's first or second four 16 bytes, for each
//   plain(row, chunk)           where weights lie that are not quantized
//   scales, index               the stage's scales, and the panel's place along K
//   first, lane                 the warp's first row, and the lane
//
// The last kPlainParts of a projection are not quantized. Their tiles have fewer rows and the same bytes, so
// they go through the same rings.
#pragma once

#include <gemm/accumulator.cuh>

constexpr int kQuantizedK = 128, kSteps = 4, kInputBytes = kQuantizedK * sizeof(Element);

// Four bits a code make a pair most cheaply of columns j and j + 4. But then the tokens must be put in that
// order, which costs more if there are many, and each warp does it for itself.
constexpr bool kNibblesInterleaved = kStaged || kTokenTiles <= 2;

// A word whose halves begin with the codes of a chunk's pair j.
SD_INLINE u32 nibble_pair(u32 codes, int j) {
  return kNibblesInterleaved ? codes >> 4 * j : __byte_perm(codes, codes >> 4, 0x0400 + 0x0101 * j);
}

// From the columns' own order to that of an interleaved format's pairs.
SD_INLINE void interleave(u32 (&x)[4]) {
  const u32 a = x[0], b = x[1], c = x[2], d = x[3];
  x[0] = __byte_perm(a, c, 0x5410), x[1] = __byte_perm(a, c, 0x7632);
  x[2] = __byte_perm(b, d, 0x5410), x[3] = __byte_perm(b, d, 0x7632);
}

// The quantized tiles of a projection, and then the plain ones.
template <typename Format>
struct MixedTiles {
  static constexpr int kPlainRows = kRows * Format::kBits / 16;
  static_assert(Format::kKind == Kind::kQuantized && kColumns % 8 == 0 && !(kGated && kPlainParts));

  static SD_INLINE int first_plain(const Operands& p) {
    return kPlainParts ? p.first_column[(kParts - kPlainParts) % kMaxParts] : p.n;
  }
  static SD_INLINE int tiles(const Operands& p) {
    return ceil_div(first_plain(p), kColumns) + ceil_div(p.n - first_plain(p), kPlainRows);
  }
  static SD_INLINE Span span(const Operands& p, int tile) {
    const int beyond = tile - ceil_div(first_plain(p), kColumns);
    const int first = first_plain(p) + beyond * kPlainRows;
    if (kPlainParts && beyond >= 0) return {first, lesser(first + kPlainRows, p.n), true};
    return {tile * kColumns, first_plain(p)};
  }

  // Rows past the end repeat the last one.
  static SD_INLINE MatrixRow row_of(const Operands& p, Span span, int row) {
    const int half = kGated && row >= kColumns;
    return matrix_row(p, half, lesser(span.first + row - half * kColumns, span.end - 1));
  }
};

// Plain weights in a format's order. Rows past the tile's last read that again.
template <typename Format>
struct PlainEight {
  const char* chunks[kSteps];

  template <typename Panel>
  SD_INLINE void read(const Panel& panel, int eight) {
    const int row = lesser(panel.first + 8 * eight + panel.lane / 4, MixedTiles<Format>::kPlainRows - 1);
    SD_UNROLL for (int step = 0; step < kSteps; ++step)
      chunks[step] = panel.plain(row, Format::chunk_of(step, panel.lane % 4));
  }
  SD_INLINE void expand(u32 (&w)[4], int step) const {
    load_pairs(w, chunks[step]);
    if (Format::kInterleaved) interleave(w);
  }
  SD_INLINE float factor(int) const { return 1; }
};

// Adds a panel's product on warp-level MMA. take_tokens(x, t, step) gives the other operand for token tile t.
// If kStepsAFactor is 0, the sums are left unscaled.
template <typename Eight, int kStepsAFactor, int kRowTiles, int kRowWarps, typename Panel, typename Take>
SD_INLINE void expand_and_add(Accumulator<kRowTiles, kRowWarps>& accumulator, Panel panel, Take take_tokens) {
  constexpr int kEights = kRows / kRowWarps / 8, kRun = kStepsAFactor ? kStepsAFactor : kSteps;
  Eight eights[kEights];
  SD_UNROLL for (int i = 0; i < kEights; ++i) eights[i].read(panel, i);
  SD_UNROLL for (int first = 0; first < kSteps; first += kRun) {
    float unscaled[kRowTiles][kTokenTiles][4] = {};
    auto& sums = kStepsAFactor ? unscaled : accumulator.sums;
    SD_UNROLL for (int step = first; step < first + kRun; ++step) {
      u32 w[2 * kRowTiles][4] = {};
      SD_UNROLL for (int i = 0; i < kEights; ++i) eights[i].expand(w[i], step);
      SD_UNROLL for (int t = 0; t < kTokenTiles; ++t) {
        u32 x[4];
        take_tokens(x, t, step);
        SD_UNROLL for (int j = 0; j < 4; j += 2)
          SD_UNROLL for (int r = 0; r < kRowTiles; ++r)
            mma(sums[r][t], {w[2 * r][j], w[2 * r + 1][j], w[2 * r][j + 1], w[2 * r + 1][j + 1]}, x[j],
                x[j + 1]);
      }
    }
    SD_UNROLL for (int i = 0; i < (kStepsAFactor ? kEights : 0); ++i) {
      const float factor = eights[i].factor(first / kRun);
      SD_UNROLL for (int t = 0; t < kTokenTiles; ++t)
        SD_UNROLL for (int j = i % 2 * 2; j < i % 2 * 2 + lesser(2, kTokens); ++j)
          accumulator.sums[i / 2][t][j] += factor * sums[i / 2][t][j];
    }
  }
}
