// What the two projections of a layer of experts share. As in skinny.cu, a block's warps take the panels of a
// tile in turn, each through a ring of its own, and the stream runs on from one tile into the next.
//
// Assumes widths that are multiples of 8, and 16-byte alignment.
#pragma once

// Nothing is fused into these products, so the projections' options are off.
constexpr bool kNorm = false, kNormOffset = false, kBias = false, kResidual = false, kChooses = false;
constexpr int kParts = 1, kWidth = 1;

#include <formats/bf16.cuh>
#include <gemm/accumulator.cuh>
#include <moe/choices.cuh>
#include <gemm/panels.cuh>

struct Params {
  const bf16 *gate_up, *down;  // [kExperts, 2 kInner, kHidden] and [kExperts, kHidden, kInner]
  const bf16 *shared_gate, *shared_up, *shared_down;
  const float* logits;
  const int* slots;
  const bf16 *normed, *residual;
  bf16* activated;  // [kPairs, kActivatedPitch]
  bf16* out;
};

constexpr int kWarps = kThreads / 32, kPanelBytes = Panel<Bf16>::kBytes, kRingBytes = kStages * kPanelBytes;
constexpr int kActivatedPitch = kInner > kSharedInner ? kInner : kSharedInner;
using Product = Accumulator<ceil_div(kRows, 16), 1>;

// kColumns rows of one expert's matrix from `first_row` on, for a group. When kGated, as many of a second
// matrix.
struct Tile {
  const bf16* matrix[kHalves];
  int first_row, rows, k, group;

  SD_INLINE int steps() const { return ceil_div(k, kPanelK * kWarps); }
};

// tile_of(i) is the block's i-th tile, and input_of(pair) the row that a pair multiplies.
template <typename TileOf, typename InputOf>
struct Ring {
  const TileOf tile_of;
  const InputOf input_of;
  const Choices& choices;
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  struct Cursor {
    int tile = 0, step = 0;
  } weights, inputs;
  int tiles = 0, filled = 0, stage = 0;

  SD_INLINE Ring(TileOf tile_of, InputOf input_of, const Choices& choices)
      : tile_of(tile_of), input_of(input_of), choices(choices) {}

  // Requests weights alone, of the first `known` tiles.
  SD_INLINE void fill(int known) {
    SD_NO_UNROLL for (; filled < kStages && weights.tile < known; ++filled) request_weights(panel(filled));
  }

  SD_INLINE void start(int all) {
    tiles = all;
    SD_NO_UNROLL for (int i = 0; i < kStages; ++i) request(panel(i), i >= filled);
  }

  // For each tile in turn.
  SD_INLINE Product multiply(const Tile& tile) {
    Product product(0, lane);
    SD_NO_UNROLL for (int step = 0; step < tile.steps(); ++step) {
      wait_for_copies<kStages - 1>();
      __syncwarp();
      product.add(Panel<Bf16>{panel(stage)});
      __syncwarp();
      request(panel(stage), true);
      stage = stage + 1 == kStages ? 0 : stage + 1;
    }
    return product;
  }

 private:
  SD_INLINE char* panel(int index) const { return shared_memory() + warp * kRingBytes + index * kPanelBytes; }

  // The lane's column in the cursor's panel. The cursor moves on.
  SD_INLINE int take(Cursor& cursor, const Tile& tile) const {
    const int column = (cursor.step * kWarps + warp) * kPanelK + lane % 8 * 8;
    if (++cursor.step == tile.steps()) cursor.step = 0, ++cursor.tile;
    return column;
  }

  SD_INLINE void request(char* to, bool with_weights) {
    if (with_weights && weights.tile < tiles) request_weights(to);
    if (inputs.tile < tiles) request_inputs(to);
    commit_copies();
  }

  // Columns past k become zeros, and rows past the last repeat it.
  SD_INLINE void request_weights(char* to) {
    const Tile tile = tile_of(weights.tile);
    const int column = take(weights, tile);
    SD_UNROLL for (int i = 0; i < kRows; i += 4) {
      const int row = lesser(tile.first_row + i % kColumns + lane / 8, tile.rows - 1);
      const bf16* from = tile.matrix[i / kColumns] + (row * tile.k + lesser(column, tile.k - 8));
      copy_async(panel_chunk(to, i + lane / 8, lane % 8), from, column < tile.k);
    }
  }

  // The rows that a group does not fill keep what they held. It only reaches sums that are dropped.
  SD_INLINE void request_inputs(char* to) {
    const Tile tile = tile_of(inputs.tile);
    const int column = take(inputs, tile), first = choices.first[tile.group],
              count = choices.count(tile.group);
    SD_UNROLL for (int i = 0; i < kTokens; i += 4) if (const int row = i + lane / 8; row < count)
        copy_async(panel_chunk(to, kRows + row, lane % 8), input_of(first + row) + lesser(column, tile.k - 8),
                   column < tile.k);
  }
};

// Shared memory holds the rings, the choices, and then each warp's plane of kFloats.
template <int kFloats>
struct Scratch {
  Choices choices;
  float planes[kWarps][kFloats];

  static SD_INLINE Scratch& get() {
    static_assert(kWarps * kRingBytes + sizeof(Scratch) <= kSharedBytes && kColumns % 4 == 0 && kTokens <= 8);
    return *reinterpret_cast<Scratch*>(shared_memory() + kWarps * kRingBytes);
  }

  SD_INLINE float total(int at) const {
    float sum = 0;
    SD_UNROLL for (int w = 0; w < kWarps; ++w) sum += planes[w][at];
    return sum;
  }
};
