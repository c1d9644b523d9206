// Panels of quantized weights that the computing warps fill themselves, with cp.async: the codes, the scales,
// the tokens and the norm's weight.
#pragma once

#include <gemm/expanding.cuh>
#include <gemm/panels.cuh>

template <int kBits>
struct Codes {
  static constexpr int kChunks = kBits, kBytes = kRows * kChunks * 16;  // of 16 bytes in a row; of all rows

  // The place of a panel's i-th 16 bytes. Neighbouring rows then cover all the banks.
  static SD_INLINE int swizzled(int i) { return 16 * (i ^ (kBits == 4 ? i >> 3 & 3 : i >> 1 & 4)); }
};

template <typename Format>
struct Panels<Format, Kind::kQuantized> : MixedTiles<Format> {
  using Codes = ::Codes<Format::kBits>;
  static constexpr int kK = kQuantizedK;
  static constexpr int kTokensAt = Codes::kBytes + ceil_div(Format::kScaleBytes, 16) * 16;
  static constexpr int kNormAt = kTokensAt + kTokens * kInputBytes, kBytes = kNormAt + kNorm * kInputBytes;
  using Tiles = MixedTiles<Format>;

  struct Landed {
    const char *start, *scales;
    int index, first, lane;

    SD_INLINE Landed(const char* start, int index, int first, int lane)
        : start(start), scales(start + Codes::kBytes), index(index), first(first), lane(lane) {}
    SD_INLINE const char* codes(int eight, int row, int i) const {
      return start + (first + 8 * eight) * Codes::kChunks * 16 + Codes::swizzled(row * Codes::kChunks + i);
    }
    SD_INLINE void words(u32 (&to)[4], int eight) const {
      load_matrices(to, codes(eight, lane % 8, lane / 8));
    }
    SD_INLINE void sixteen(u32 (&to)[4], int eight, int half) const {
      load_pairs(to, codes(eight, lane / 4, 4 * half + lane % 4));
    }
    SD_INLINE const char* plain(int row, int chunk) const {
      return start + Codes::swizzled(row * 16 + chunk);
    }
  };

  static SD_INLINE char* place(char* ring) { return pinned(ring); }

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

    SD_INLINE void seek(const Operands& p, int tile) {
      const Span own = Tiles::span(p, tile);
      WeightLoader<kTeam>::seek([&](int row) { return Tiles::row_of(p, own, row); }, p.k, own.plain);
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
    const int lane = accumulator.lane;
    const auto load_tokens = [&](u32 (&x)[4], int t, int step) {
      const int token = lesser(8 * t + lane / 4, kTokens - 1);
      load_pairs(x, token_chunk(panel, token, Format::chunk_of(step, lane % 4)));
    };
    if constexpr (kNorm && kRowWarps > 1) add_squares(accumulator, load_tokens);
    float squares[kTokenTiles][2][4] = {};
    u32 scale[4];
    const auto take_tokens = [&](u32 (&x)[4], int t, int step) {
      if (kNorm && t == 0) load_pairs(scale, norm_chunk(panel, Format::chunk_of(step, lane % 4)));
      load_tokens(x, t, step);
      if (kNorm && kRowWarps == 1) square(squares[t], x);
      SD_UNROLL for (int j = 0; j < 4 * kNorm; ++j) x[j] = accumulator.weighting(x[j], scale[j]);
      if (Format::kInterleaved) interleave(x);
    };
    const Landed landed(panel, index, accumulator.kWarpRows * accumulator.row_warp, lane);
    if (kPlainParts && plain) expand_and_add<PlainEight<Format>, kSteps>(accumulator, landed, take_tokens);
    else expand_and_add<typename Format::Eight, Format::kStepsAFactor>(accumulator, landed, take_tokens);
    if constexpr (kNorm && kRowWarps == 1)
      SD_UNROLL for (int t = 0; t < kTokenTiles; ++t) keep_squares(accumulator.squares[t], squares[t]);
  }

 private:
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
};
