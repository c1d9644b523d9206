// Panels of quantized weights, which are expanded in registers. The MMA multiplies exact small values, and
// FP32 factors scale its sums, so the answer is that of the dequantized weights.
//
// A panel has 128 columns, in four *steps* of 32. In a step each of a row's four lanes takes eight
// neighbouring columns, a *chunk*. Which ones is the format's choice: the tokens are read in the same order,
// so the sum is the same. In shared memory a panel is the codes, the scales, the tokens and the norm's
// weight.
//
// A quantized format provides (int4.cuh is the model):
//
//   kBits, kScaleBytes     of a code, and of all of a panel's scales
//   kStepsAFactor          the steps whose sums share a factor
//   kInterleaved           whether pair j of a chunk is columns j and j + 4, and not 2 j and 2 j + 1
//   chunk_of(step, lane)   the chunk that one of the four lanes takes
//   swizzled(chunk, odd)   its place in an even or odd token's row, so that a step's cover all the banks
//   ScaleLoader<kTeam>     seeks a tile's rows, and requests their scales for a panel
//   Eight                  a lane's share of eight rows of a panel that has landed: `expand` and `factor`
//
// Fetching a block's next stretch of codes to L2 ahead of its ring measures slower.
//
// The last kPlainParts of a projection are not quantized. Their tiles have fewer rows and the same bytes, so
// they go through the same rings.
#pragma once

#include <gemm/accumulator.cuh>
#include <gemm/panels.cuh>

constexpr int kQuantizedK = 128, kSteps = 4, kInputBytes = kQuantizedK * sizeof(Element);

template <int kBits>
struct Codes {
  static constexpr int kChunks = kBits, kBytes = kRows * kChunks * 16;  // of 16 bytes in a row; of all rows

  // The place of a panel's i-th 16 bytes. Neighbouring rows then cover all the banks.
  static SD_INLINE int swizzled(int i) { return 16 * (i ^ (kBits == 4 ? i >> 3 & 3 : i >> 1 & 4)); }

  // `first` is a multiple of 8.
  static SD_INLINE const char* at(const char* panel, int first, int row, int chunk) {
    return panel + first * kChunks * 16 + swizzled(row * kChunks + chunk);
  }
};

// Four bits a code make a pair most cheaply of columns j and j + 4. But then each tile of tokens must be put
// in that order, which costs more if there are many.
constexpr bool kNibblesInterleaved = kTokenTiles <= 2;

// A word whose halves begin with the codes of a chunk's pair j.
SD_INLINE u32 nibble_pair(u32 codes, int j) {
  return kNibblesInterleaved ? codes >> 4 * j : __byte_perm(codes, codes >> 4, 0x0400 + 0x0101 * j);
}

// Between the columns' own order and that of an interleaved format's pairs.
SD_INLINE void interleave(u32 (&x)[4]) {
  const u32 a = x[0], b = x[1], c = x[2], d = x[3];
  x[0] = __byte_perm(a, c, 0x5410), x[1] = __byte_perm(a, c, 0x7632);
  x[2] = __byte_perm(b, d, 0x5410), x[3] = __byte_perm(b, d, 0x7632);
}

template <typename Format>
struct Panels<Format, Kind::kQuantized> {
  using Codes = ::Codes<Format::kBits>;
  static constexpr int kK = kQuantizedK, kPlainRows = kRows * Format::kBits / 16;
  static constexpr int kTokensAt = Codes::kBytes + ceil_div(Format::kScaleBytes, 16) * 16;
  static constexpr int kNormAt = kTokensAt + kTokens * kInputBytes, kBytes = kNormAt + kNorm * kInputBytes;
  static_assert(Format::kKind == Kind::kQuantized && kColumns % 8 == 0 && !(kGated && kPlainParts));

  static SD_INLINE char* place(char* ring) { return pinned(ring); }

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

  // Sixteen threads copy one row of inputs, in its own order: a copy whose neighbouring lanes do not share a
  // sector of 32 bytes asks L2 for each chunk by itself. Columns past k become zeros.
  static SD_INLINE char* token_chunk(char* panel, int token, int chunk) {
    return panel + kTokensAt + token * kInputBytes + Format::swizzled(chunk, token % 2) * 16;
  }
  static SD_INLINE char* norm_chunk(char* panel, int chunk) {
    return panel + kNormAt + Format::swizzled(chunk, 0) * 16;
  }
  static SD_INLINE void request_token(char* panel, int token, const Element* from, int thread, int index,
                                      int k) {
    const int column = index * kK + thread % 16 * 8;
    copy_async(token_chunk(panel, token, thread % 16), from + u32(column), column < k);
  }

  // kTeam threads copy a tile's codes and scales. Columns past k become zeros.
  template <int kTeam>
  struct WeightLoader {
    static constexpr int kAll = Codes::kBytes / 16, kCopies = ceil_div(kAll, kTeam);
    const int thread;
    const char* from[kCopies];
    int chunks, columns_left;  // in a row of a panel; from the thread's first column on
    typename Format::template ScaleLoader<kTeam> scales;

    SD_INLINE explicit WeightLoader(int thread) : thread(thread) {}

    // row_of(i) is the tile's i-th `MatrixRow`.
    template <typename RowOf>
    SD_INLINE void seek(RowOf row_of, int k, bool plain = false) {
      const int shift = plain ? 4 : Format::kBits == 4 ? 2 : 3, chunk = thread & ((1 << shift) - 1);
      chunks = 1 << shift, columns_left = k - (chunk << (7 - shift));
      SD_UNROLL for (int i = 0; i < kCopies; ++i) {
        const MatrixRow row = row_of(lesser(thread + i * kTeam, kAll - 1) >> shift);
        from[i] = row.matrix.codes + u64(u32(row.index)) * (u32(k) / 8 << shift) + chunk * 16;
      }
      scales.seek(row_of, thread, k);
    }

    SD_INLINE void request(char* panel, int index) const {
      const int width = kPlainParts ? chunks : Codes::kChunks;
      SD_UNROLL for (int i = 0; i < kCopies; ++i)
        copy_async_if((i + 1) * kTeam <= kAll || thread + i * kTeam < kAll,
                      panel + Codes::swizzled(thread) + i * kTeam * 16,
                      from[i] + u32(index) * u64(width * 16), index * kK < columns_left);
      scales.request(width == Codes::kChunks, panel + Codes::kBytes, thread, index);
    }
  };

  template <int kTeam>
  struct Loader : WeightLoader<kTeam> {
    using WeightLoader<kTeam>::thread;
    const Element *tokens, *norm;
    int inputs_left;

    SD_INLINE explicit Loader(int thread) : WeightLoader<kTeam>(thread) {}

    // Rows past the end repeat the last one.
    SD_INLINE void seek(const Operands& p, int tile) {
      const Span own = span(p, tile);
      const auto row_of = [&](int row) {
        const int half = kGated && row >= kColumns;
        return matrix_row(p, half, lesser(own.first + row - half * kColumns, own.end - 1));
      };
      WeightLoader<kTeam>::seek(row_of, p.k, own.plain);
      const int column = thread % 16 * 8;
      tokens = p.x + thread / 16 * p.x_stride + column, norm = p.norm + column, inputs_left = p.k - column;
    }

    SD_INLINE void request_weights(const Operands& p, char* panel, int index) const {
      this->request(panel, index);
      if (kNorm)
        copy_async_if(thread < 16, norm_chunk(panel, thread), norm + u32(index) * u64(kK),
                      index * kK < inputs_left);
    }

    SD_INLINE void request_tokens(const Operands& p, char* panel, int index) const {
      char* const to = token_chunk(panel, thread / 16, thread % 16);
      SD_UNROLL for (int first = 0; first < kTokens; first += kTeam / 16)
        copy_async_if(first + kTeam / 16 <= kTokens || first + thread / 16 < kTokens,
                      to + first * kInputBytes, tokens + u32(index) * u64(kK) + first * p.x_stride,
                      index * kK < inputs_left);
    }
  };

  template <int kRowTiles, int kRowWarps>
  static SD_INLINE void add(Accumulator<kRowTiles, kRowWarps>& accumulator, char* panel, int index,
                            bool plain = false) {
    if (kPlainParts && plain) multiply<PlainEight, kSteps>(accumulator, panel, index);
    else multiply<typename Format::Eight, Format::kStepsAFactor>(accumulator, panel, index);
  }

 private:
  // Rows past the tile's last read that again.
  struct PlainEight {
    const char* panel;
    int first_chunk, lane;

    SD_INLINE void read(const char* start, int, int first, int own_lane) {
      panel = start, lane = own_lane, first_chunk = lesser(first + lane / 4, kPlainRows - 1) * 16;
    }
    SD_INLINE void expand(u32 (&w)[4], int step) const {
      load_pairs(w, panel + Codes::swizzled(first_chunk + Format::chunk_of(step, lane % 4)));
      if (Format::kInterleaved) interleave(w);
    }
    SD_INLINE float factor(int) const { return 1; }
  };

  // The squares of even pairs come to lie on the diagonal of the upper rows of one product, and those of odd
  // pairs on that of the lower rows of another. In this form no operand has to be moved.
  static SD_INLINE void square(float (&products)[2][4], const u32 (&x)[4]) {
    SD_UNROLL for (int j = 0; j < 4; ++j) mma_of_eight(products[j % 2], x[j & 2], x[j | 1], x[j]);
  }
  static SD_INLINE void keep_squares(float (&squares)[4], const float (&products)[2][4]) {
    SD_UNROLL for (int i = 0; i < 2; ++i) squares[i] += products[0][i] + products[1][2 + i];
  }

  // Where warps share out the squares, each reads its own tokens once more, and the main loop has no branch.
  template <int kRowTiles, int kRowWarps, typename Load>
  static SD_INLINE void add_squares(Accumulator<kRowTiles, kRowWarps>& accumulator, Load load_tokens) {
    SD_UNROLL for (int own = 0; own < ceil_div(kTokenTiles, kRowWarps); ++own) {
      const int t = own * kRowWarps + accumulator.row_warp;
      if (t >= kTokenTiles) return;
      float products[2][4] = {};
      SD_UNROLL for (int step = 0; step < kSteps; ++step) {
        u32 x[4];
        load_tokens(x, t, step), square(products, x);
      }
      keep_squares(accumulator.squares[own], products);
    }
  }

  template <typename Eight, int kStepsAFactor, int kRowTiles, int kRowWarps>
  static SD_INLINE void multiply(Accumulator<kRowTiles, kRowWarps>& accumulator, char* panel, int index) {
    constexpr int kEights = lesser(2 * kRowTiles, kRows / 8);
    const int lane = accumulator.lane;
    const auto load_tokens = [&](u32 (&x)[4], int t, int step) {
      const int token = lesser(8 * t + lane / 4, kTokens - 1);
      load_pairs(x, token_chunk(panel, token, Format::chunk_of(step, lane % 4)));
    };
    if constexpr (kNorm && kRowWarps > 1) add_squares(accumulator, load_tokens);
    float squares[kTokenTiles][2][4] = {};
    Eight eights[kEights];
    SD_UNROLL for (int i = 0; i < kEights; ++i)
      eights[i].read(panel, index, (accumulator.row_warp * kEights + i) * 8, lane);
    SD_UNROLL for (int first = 0; first < kSteps; first += kStepsAFactor) {
      float sums[kRowTiles][kTokenTiles][4] = {};
      SD_UNROLL for (int step = first; step < first + kStepsAFactor; ++step) {
        u32 w[2 * kRowTiles][4] = {}, scale[4];
        SD_UNROLL for (int i = 0; i < kEights; ++i) eights[i].expand(w[i], step);
        if (kNorm) load_pairs(scale, norm_chunk(panel, Format::chunk_of(step, lane % 4)));
        SD_UNROLL for (int t = 0; t < kTokenTiles; ++t) {
          u32 x[4];
          load_tokens(x, t, step);
          if (kNorm && kRowWarps == 1) square(squares[t], x);
          SD_UNROLL for (int j = 0; j < 4 * kNorm; ++j) x[j] = accumulator.weighting(x[j], scale[j]);
          if (Format::kInterleaved) interleave(x);
          SD_UNROLL for (int j = 0; j < 4; j += 2)
            SD_UNROLL for (int r = 0; r < kRowTiles; ++r)
              mma(sums[r][t], {w[2 * r][j], w[2 * r + 1][j], w[2 * r][j + 1], w[2 * r + 1][j + 1]}, x[j],
                  x[j + 1]);
        }
      }
      SD_UNROLL for (int i = 0; i < kEights; ++i) {
        const float factor = eights[i].factor(first / kStepsAFactor);
        SD_UNROLL for (int t = 0; t < kTokenTiles; ++t)
          SD_UNROLL for (int j = i % 2 * 2; j < i % 2 * 2 + lesser(2, kTokens); ++j)
            accumulator.sums[i / 2][t][j] += factor * sums[i / 2][t][j];
      }
    }
    if constexpr (kNorm && kRowWarps == 1)
      SD_UNROLL for (int t = 0; t < kTokenTiles; ++t) keep_squares(accumulator.squares[t], squares[t]);
  }
};
