// Panels that the computing warps fill themselves, with cp.async: the tile's weights, the tokens, then the
// norm's weight.
#pragma once

#include <gemm/projection.cuh>

constexpr int kNormRow = kRows + kTokens, kInputRows = kTokens + kNorm;

template <typename WeightFormat>
struct Panel {
  using Format = WeightFormat;
  static constexpr int kBytes = Format::kPanelBytes + kInputRows * kRowBytes;
  char* start;

  // `first` is a multiple of 8.
  SD_INLINE char* weights(int first, int row, int chunk) const {
    return panel_chunk(start + first * kRowBytes, row, chunk);
  }
  SD_INLINE char* tokens(int first, int row, int chunk) const {
    return panel_chunk(origin() + first * kRowBytes, kRows + row, chunk);
  }
  SD_INLINE char* norm(int chunk) const { return panel_chunk(origin(), kNormRow, chunk); }

 private:
  // The inputs follow the weights of any format as they would follow kRows rows of BF16.
  SD_INLINE char* origin() const { return start + Format::kPanelBytes - kRows * kRowBytes; }
};

// kTeam threads fill one panel of a format in rows, eight to a row of inputs. Columns past k become zeros.
template <typename Format, int kTeam>
struct PanelLoader : Format::template Loader<kTeam> {
  using Rows = typename Format::template Loader<kTeam>;
  using Rows::chunk;
  using Rows::first_row;
  static constexpr int kRowsAtOnce = kTeam / 8;

  SD_INLINE explicit PanelLoader(int thread) : Rows(thread) {}

  SD_INLINE void request_weights(const Operands& p, char* panel, int index) const {
    const bool valid = index * kPanelK + chunk * 8 < p.k;
    const int column = valid ? index * kPanelK + chunk * 8 : 0;
    Rows::request(panel, column, valid);
    if (kNorm && first_row == 0) copy_async(Panel<Format>{panel}.norm(chunk), p.norm + column, valid);
  }

  SD_INLINE void request_tokens(const Operands& p, char* panel, int index) const {
    const bool valid = index * kPanelK + chunk * 8 < p.k;
    const int column = valid ? index * kPanelK + chunk * 8 : 0;
    SD_UNROLL for (int i = 0; i < ceil_div(kTokens, kRowsAtOnce); ++i) {
      const int token = first_row + i * kRowsAtOnce;
      if ((i + 1) * kRowsAtOnce <= kTokens || token < kTokens)
        copy_async(Panel<Format>{panel}.tokens(0, token, chunk), p.x + token * p.x_stride + column, valid);
    }
  }
};

// How a kernel goes through a format's tiles and panels. quantized.cuh has that of the quantized formats.
template <typename Format, Kind = Format::kKind>
struct Panels {
  static constexpr int kK = kPanelK, kBytes = Panel<Format>::kBytes;

  template <int kTeam>
  using Loader = PanelLoader<Format, kTeam>;

  static SD_INLINE char* place(char* ring) { return ring; }
  static SD_INLINE int tiles(const Operands& p) { return ceil_div(p.n, kColumns); }
  static SD_INLINE Span span(const Operands& p, int tile) { return {tile * kColumns, p.n}; }

  template <typename Accumulator>
  static SD_INLINE void add(Accumulator& accumulator, char* panel, int, bool = false) {
    accumulator.add(Panel<Format>{panel});
  }
};
