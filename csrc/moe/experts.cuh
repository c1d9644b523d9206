// What the two projections of a layer of experts share. As in skinny.cu, a block's warps take the panels of a
// tile in turn, each through a ring of its own, and the stream runs on from one tile into the next.
//
// Assumes widths that are multiples of 8, and 16-byte alignment.
#pragma once

#include <gemm/accumulator.cuh>
#include <gemm/quantized.cuh>
#include <moe/choices.cuh>

// The launcher names the formats of the routed experts and of the shared one, as `Routed` and `Shared`.
struct Params {
  Matrix gate_up, down;  // [kExperts 2 kInner, kHidden] and [kExperts kHidden, kInner]
  Matrix shared_gate, shared_up, shared_down;
  const float* logits;
  const int* slots;
  const Element *normed, *residual;
  Element* activated;  // [kPairs, kActivatedPitch]
  Element* out;
};

constexpr int kWarps = kThreads / 32, kSlices = kWarps / kTeams;
constexpr int kPanelBytes = -lesser(-Panels<Routed>::kBytes, -Panels<Shared>::kBytes);
constexpr int kRingBytes = kStages * kPanelBytes;
constexpr int kActivatedPitch = kInner > kSharedInner ? kInner : kSharedInner;
using Product = Accumulator<ceil_div(kRows, 16), 1>;

// kColumns rows of one expert's matrix from `first_row` on, for a group. When kGated, as many of a second
// matrix.
struct Tile {
  MatrixRow matrix[kHalves];  // the expert's first row
  int first_row, rows, k, group;
};

// One warp's requests for a tile's panel. Columns past k become zeros, and rows past the last repeat it.
template <typename Format, Kind = Format::kKind>
struct Requests {
  static constexpr int kTokensAtOnce = 4;

  static SD_INLINE void weights(char* to, const Tile& tile, int index, int lane) {
    const int column = index * kPanelK + lane % 8 * 8;
    SD_UNROLL for (int i = 0; i < kRows; i += 4) {
      const MatrixRow& first = tile.matrix[i / kColumns];
      const int row = lesser(tile.first_row + i % kColumns + lane / 8, tile.rows - 1);
      const Element* from = reinterpret_cast<const Element*>(first.matrix.codes) + i64(first.index) * tile.k;
      copy_async(panel_chunk(to, i + lane / 8, lane % 8), from + (row * tile.k + lesser(column, tile.k - 8)),
                 column < tile.k);
    }
  }

  static SD_INLINE void token(char* to, int token, const Element* from, int index, int k, int lane) {
    const int column = index * kPanelK + lane % 8 * 8;
    copy_async(panel_chunk(to, kRows + token, lane % 8), from + lesser(column, k - 8), column < k);
  }
};

template <typename Format>
struct Requests<Format, Kind::kQuantized> {
  static constexpr int kTokensAtOnce = 2;

  static SD_INLINE void weights(char* to, const Tile& tile, int index, int lane) {
    const auto row_of = [&](int row) {
      const bool second = kGated && row >= kColumns;
      MatrixRow found = second ? tile.matrix[kHalves - 1] : tile.matrix[0];
      found.index += lesser(tile.first_row + row - second * kColumns, tile.rows - 1);
      return found;
    };
    typename Panels<Format>::template WeightLoader<32> loader(lane);
    loader.seek(row_of, tile.k);
    loader.request(to, index);
  }

  static SD_INLINE void token(char* to, int token, const Element* from, int index, int k, int lane) {
    Panels<Format>::request_token(to, token, from, lane, index, k);
  }
};

template <typename A, typename B>
constexpr bool kSame = false;
template <typename A>
constexpr bool kSame<A, A> = true;

// Calls visit(format) with an object of the tile's format.
template <typename Visit>
SD_INLINE void in_format_of(const Tile& tile, Visit visit) {
  if (!kSame<Routed, Shared> && tile.group < kSharedGroups) visit(Shared{});
  else visit(Routed{});
}

template <typename Format>
SD_INLINE int steps_of(const Tile& tile, Format) {
  return ceil_div(tile.k, Panels<Format>::kK * kSlices);
}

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
    in_format_of(tile, [&](auto format) {
      SD_NO_UNROLL for (int step = 0; step < steps_of(tile, format); ++step) {
        wait_for_copies<kStages - 1>();
        __syncwarp();
        Panels<decltype(format)>::add(product, panel(stage), step * kSlices + warp % kSlices);
        __syncwarp();
        request(panel(stage), true);
        stage = stage + 1 == kStages ? 0 : stage + 1;
      }
    });
    return product;
  }

 private:
  SD_INLINE char* panel(int index) const { return shared_memory() + warp * kRingBytes + index * kPanelBytes; }

  // The index of the cursor's panel in its tile of so many steps. The cursor moves on.
  SD_INLINE int take(Cursor& cursor, int steps) const {
    const int index = cursor.step * kSlices + warp % kSlices;
    if (++cursor.step == steps) cursor.step = 0, ++cursor.tile;
    return index;
  }

  SD_INLINE void request(char* to, bool with_weights) {
    if (with_weights && weights.tile < tiles) request_weights(to);
    if (inputs.tile < tiles) request_inputs(to);
    commit_copies();
  }

  SD_INLINE void request_weights(char* to) {
    const Tile tile = tile_of(weights.tile);
    in_format_of(tile, [&](auto format) {
      Requests<decltype(format)>::weights(to, tile, take(weights, steps_of(tile, format)), lane);
    });
  }

  // The rows that a group does not fill keep what they held. It only reaches sums that are dropped.
  SD_INLINE void request_inputs(char* to) {
    const Tile tile = tile_of(inputs.tile);
    const int first = choices.first[tile.group], count = choices.count(tile.group);
    in_format_of(tile, [&](auto format) {
      using Own = Requests<decltype(format)>;
      const int index = take(inputs, steps_of(tile, format));
      SD_UNROLL for (int i = 0; i < kTokens; i += Own::kTokensAtOnce)
        if (const int row = i + lane / (32 / Own::kTokensAtOnce); row < count)
          Own::token(to, row, input_of(first + row), index, tile.k, lane);
    });
  }
};

// Shared memory holds the rings, the choices, and then each warp's plane of kFloats.
template <int kFloats>
struct Scratch {
  Choices choices;
  float planes[kWarps][kFloats];

  static SD_INLINE Scratch& get() {
    static_assert(kWarps * kRingBytes + sizeof(Scratch) <= kSharedBytes && kColumns % 4 == 0 && kTokens <= 8);
    static_assert(kStages >= 1);
    return *reinterpret_cast<Scratch*>(shared_memory() + kWarps * kRingBytes);
  }

  SD_INLINE float total(int at) const {
    float sum = 0;
    SD_UNROLL for (int w = 0; w < kWarps; ++w) sum += planes[w][at];
    return sum;
  }
};
