// Panels that the computing warps fill themselves, with cp.async: the tile's rows, the tokens, then the
// norm's weight.
#pragma once

#include <gemm/projection.cuh>

constexpr int kNormRow = kRows + kTokens;
constexpr int kPanelBytes = (kNormRow + kNorm) * kRowBytes;

// The 16-byte chunks of a row are swizzled, so that one chunk of eight neighbouring rows covers all the
// banks.
SD_INLINE char* panel_chunk(char* panel, int row, int chunk) {
  return panel + row * kRowBytes + ((chunk ^ row) & 7) * 16;
}

struct Panel {
  char* start;

  // `first` is a multiple of 8.
  SD_INLINE char* weights(int first, int row, int chunk) const {
    return panel_chunk(start + first * kRowBytes, row, chunk);
  }
  SD_INLINE char* tokens(int first, int row, int chunk) const { return weights(first, kRows + row, chunk); }
  SD_INLINE char* norm(int chunk) const { return panel_chunk(start, kNormRow, chunk); }
};

// kTeam threads fill one panel, eight to a row. Columns past k become zeros.
template <int kTeam>
struct PanelLoader {
  static constexpr int kRowsAtOnce = kTeam / 8, kCopies = ceil_div(kRows, kRowsAtOnce);
  const int first_row, chunk;
  const bf16* rows[kCopies];

  SD_INLINE explicit PanelLoader(int thread) : first_row(thread / 8), chunk(thread % 8) {}

  SD_INLINE void seek(const Operands& p, int tile) {
    SD_UNROLL for (int i = 0; i < kCopies; ++i) rows[i] = row_of_tile(p, tile, first_row + i * kRowsAtOnce);
  }

  SD_INLINE void request_weights(const Operands& p, char* panel, int index) const {
    const bool valid = index * kPanelK + chunk * 8 < p.k;
    const int column = valid ? index * kPanelK + chunk * 8 : 0;
    SD_UNROLL for (int i = 0; i < kCopies; ++i) {
      const int row = first_row + i * kRowsAtOnce;
      if ((i + 1) * kRowsAtOnce <= kRows || row < kRows)
        copy_async(panel_chunk(panel, row, chunk), rows[i] + column, valid);
    }
    if (kNorm && first_row == 0) copy_async(panel_chunk(panel, kNormRow, chunk), p.norm + column, valid);
  }

  SD_INLINE void request_tokens(const Operands& p, char* panel, int index) const {
    const bool valid = index * kPanelK + chunk * 8 < p.k;
    const int column = valid ? index * kPanelK + chunk * 8 : 0;
    SD_UNROLL for (int i = 0; i < ceil_div(kTokens, kRowsAtOnce); ++i) {
      const int token = first_row + i * kRowsAtOnce;
      if ((i + 1) * kRowsAtOnce <= kTokens || token < kTokens)
        copy_async(panel_chunk(panel, kRows + token, chunk), p.x + token * p.x_stride + column, valid);
    }
  }
};
