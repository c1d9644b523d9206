// A warp's requests for the panels of a format in tiles. It takes every kWarps-th panel of every gridDim.x-th
// tile, on pointers that only move on.
#pragma once

#include <gemm/panels.cuh>

template <typename Format>
struct TileLoader {
  static constexpr int kCopies = ceil_div(kInputRows, 4), kPanelBytes = Format::kPanelBytes;
  static constexpr int kPanels = ceil_div(Format::kK, kPanelK);
  const int lane, steps, first_column, to_next_tile;
  const char* weights;
  const Element* inputs[kCopies];
  int step = 0;  // of the next weights, within their tile

  SD_INLINE TileLoader(const Operands& p, const char* tiles, int warp, int lane, int steps)
      : lane(lane),
        steps(steps),
        first_column(warp * kPanelK + lane % 8 * 8),
        to_next_tile(gridDim.x * Format::kStride - (steps - 1) * kWarps * kPanelBytes),
        weights(tiles + i64(blockIdx.x) * Format::kStride + Format::kHeadingBytes + warp * kPanelBytes +
                lane * 16) {
    SD_UNROLL for (int i = 0; i < kCopies; ++i)
      inputs[i] = 4 * i + lane / 8 < kTokens ? p.x + (4 * i + lane / 8) * p.x_stride : p.norm;
  }

  SD_INLINE void request_weights(char* panel, bool wanted) {
    SD_UNROLL for (int at = 0; at < kPanelBytes; at += 512)
      copy_async_if(wanted & (at + 512 <= kPanelBytes || lane * 16 < kPanelBytes - at),
                    panel + lane * 16 + at, weights + at);
    weights += u32(step + 1 == steps ? to_next_tile : kWarps * kPanelBytes);
    step = step + 1 == steps ? 0 : step + 1;
  }

  // Columns past k become zeros.
  SD_INLINE void request_inputs(char* panel, bool wanted, int of_step) const {
    const int column = of_step * kWarps * kPanelK + first_column;
    const bool valid = Format::kK % kPanelK == 0 || column < Format::kK;
    SD_UNROLL for (int i = 0; i < kCopies; ++i) {
      const int row = 4 * i + lane / 8;
      char* const to = Panel<Format>{panel}.tokens(0, row, lane % 8);
      copy_async_if(wanted & (4 * i + 4 <= kInputRows || row < kInputRows), to,
                    inputs[i] + (valid ? column : 0), valid);
    }
  }
};
