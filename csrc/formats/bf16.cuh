// 16-bit weights, read in rows where the host keeps them. gemm/projection.cuh says what a format provides.
#pragma once

#include <gemm/projection.cuh>

struct Bf16 {
  static constexpr Kind kKind = Kind::kPlain;
  static constexpr int kPanelBytes = kRows * kRowBytes;

  // kTeam threads copy a tile's rows, eight threads to a row.
  template <int kTeam>
  struct Loader {
    static constexpr int kRowsAtOnce = kTeam / 8, kCopies = ceil_div(kRows, kRowsAtOnce);
    const int first_row, chunk;
    const Element* rows[kCopies];

    SD_INLINE explicit Loader(int thread) : first_row(thread / 8), chunk(thread % 8) {}

    SD_INLINE void seek(const Operands& p, int tile) {
      SD_UNROLL for (int i = 0; i < kCopies; ++i) rows[i] = row_of_tile(p, tile, first_row + i * kRowsAtOnce);
    }

    // The thread's eight columns start at `column`, and become zeros unless they are `valid`.
    SD_INLINE void request(char* panel, int column, bool valid) const {
      SD_UNROLL for (int i = 0; i < kCopies; ++i) {
        const int row = first_row + i * kRowsAtOnce;
        if ((i + 1) * kRowsAtOnce <= kRows || row < kRows)
          copy_async(panel_chunk(panel, row, chunk), rows[i] + column, valid);
      }
    }
  };

  // For the 16 rows from `first` on, of which this lane addresses `row`, and 16 columns from `chunk` on.
  template <typename Panel>
  static SD_INLINE void fragment(u32 (&w)[4], Panel panel, int first, int row, int chunk, int lane) {
    load_matrices(w, panel.weights(first, row, chunk + lane / 16));
  }
};
