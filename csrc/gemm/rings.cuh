// A warp's ring of kStages panels in skinny.cu: one kind for formats in rows, and one for formats in tiles.
//
// `first`, `end` and `advance` count the warp's panels of a tile. For each, `take` reads the oldest stage,
// `refill` requests the next panel into it, and `finish` does what is left of the product.
//
// A ring only refers to its loader. In one object with the loader's arrays, its counters would become
// registers only after unrolling, and the compiler would make another loop of them.
#pragma once

#include <gemm/accumulator.cuh>
#include <gemm/tiles.cuh>

constexpr int kRowTiles = ceil_div(kRows, 16);
using Product = Accumulator<kRowTiles, 1>;

template <typename Format, bool kInTiles = Format::kKind == Kind::kInTiles>
struct Ring;

// In rows. A panel is multiplied where it landed.
template <typename Format>
struct Ring<Format, false> {
  using Params = Operands;
  using Loader = typename Panels<Format>::template Loader<32>;
  struct Nothing {};
  static constexpr int kStageBytes = Panels<Format>::kBytes;

  const Params& p;
  Loader& loader;
  char* const start;
  const int tiles, steps, warp;
  int next_tile = blockIdx.x, next_step = 0, filled = 0, oldest = 0;

  static SD_INLINE int this_warp() { return threadIdx.x / 32; }
  static SD_INLINE int steps_of(const Params& p, int) { return ceil_div(p.k, Panels<Format>::kK * kWarps); }
  static SD_INLINE char* place(char* start) { return Panels<Format>::place(start); }
  static SD_INLINE Loader loader_for(const Params&, int, int lane, int) { return Loader(lane); }

  SD_INLINE Ring(const Params& p, Loader& loader, char* start, int tiles, int steps, int warp, int)
      : p(p), loader(loader), start(start), tiles(tiles), steps(steps), warp(warp) {}

  SD_INLINE void fill_weights() {
    SD_NO_UNROLL for (; filled < kStages && next_tile < tiles; ++filled)
      request(start + filled * kStageBytes, false);
  }
  SD_INLINE void fill_inputs(int stage, int step) const {
    if (stage < filled) loader.request_tokens(p, start + stage * kStageBytes, step * kWarps + warp);
  }

  SD_INLINE Span open(int tile) const { return Panels<Format>::span(p, tile); }
  static SD_INLINE int first(int) { return 0; }
  static SD_INLINE int end(int steps) { return steps; }
  SD_INLINE void advance(int& step) const { ++step; }

  SD_INLINE char* stage() const { return start + oldest * kStageBytes; }

  SD_INLINE Nothing take(char* stage, Span span, int step, Product& product) const {
    Panels<Format>::add(product, stage, step * kWarps + warp, span.plain);
    return {};
  }

  SD_INLINE void refill(char* stage) {
    if (next_tile < tiles) request(stage, true);
    commit_copies();
    if (++oldest == kStages) oldest = 0;
  }

  SD_INLINE void finish(Nothing, Product&) const {}

  // Nothing is prefetched: what a block reads first of rows is not one stretch of memory.
  SD_INLINE void prefetch_upcoming() const {}

 private:
  SD_INLINE void request(char* stage, bool with_tokens) {
    if (next_step == 0) loader.seek(p, next_tile);
    loader.request_weights(p, stage, next_step * kWarps + warp);
    if (with_tokens) loader.request_tokens(p, stage, next_step * kWarps + warp);
    if (++next_step == steps) next_step = 0, next_tile += gridDim.x;
  }
};

// Weights that the next projection's blocks will ask for once they have spent their rings. Between this
// kernel's last request and that one's first, the memory would stand idle.
struct Upcoming {
  const char* start;
  int stride, blocks, warp_bytes;
};

// In tiles. A warp has little time for each panel, and few other warps hide its waits. So K is a constant,
// and a stage goes into registers and is requested again before its words are expanded.
template <typename Format>
struct Ring<Format, true> {
  struct Params : Operands {
    const char* tiles;
    Upcoming upcoming;
  };
  using Loader = TileLoader<Format>;
  using Heading = typename Format::Heading;
  using Decoder = typename Format::template Decoder<kWarps>;
  static constexpr int kStageBytes = Panel<Format>::kBytes, kPanels = Loader::kPanels;

  struct Taken {
    u32 x[2][kTokenTiles][4];
    typename Decoder::Words words;
  };

  const Params& p;
  Loader& loader;
  char* const start;
  const int tiles, warp, lane;
  Heading heading;  // of the next tile
  int left;         // panels
  int oldest_at = 0;

  // The shuffles tell the compiler that these are uniform.
  static SD_INLINE int this_warp() { return __shfl_sync(~0u, threadIdx.x / 32, 0); }
  static SD_INLINE char* place(char* start) { return pinned(start); }

  static SD_INLINE int steps_of(const Params&, int warp) {
    return kPanels % kWarps ? ceil_div(kPanels - warp, kWarps) : kPanels / kWarps;
  }
  static SD_INLINE Loader loader_for(const Params& p, int warp, int lane, int steps) {
    return Loader(p, p.tiles, warp, lane, steps);
  }

  SD_INLINE Ring(const Params& p, Loader& loader, char* start, int tiles, int steps, int warp, int lane)
      : p(p),
        loader(loader),
        start(start),
        tiles(tiles),
        warp(warp),
        lane(lane),
        heading(start_of(blockIdx.x), lane),
        left(ceil_div(tiles - int(blockIdx.x), gridDim.x) * steps) {}

  SD_INLINE void fill_weights() {
    SD_NO_UNROLL for (int stage = 0; stage < kStages; ++stage)
      loader.request_weights(start + stage * kStageBytes, stage < left);
  }
  SD_INLINE void fill_inputs(int stage, int step) const {
    loader.request_inputs(start + stage * kStageBytes, stage < left, step);
  }

  SD_INLINE Decoder open(int tile) {
    Decoder decoder(heading, start_of(tile), warp, lane);
    heading = Heading(start_of(tile + gridDim.x < tiles ? tile + gridDim.x : tile), lane);
    return decoder;
  }
  static SD_INLINE int first(int warp) { return warp; }
  static SD_INLINE int end(int) { return kPanels; }
  SD_INLINE void advance(int& panel) { panel += kWarps, --left; }

  SD_INLINE char* stage() const { return start + oldest_at; }

  SD_INLINE Taken take(char* stage, Decoder& decoder, int panel, Product& product) const {
    Taken taken;
    u32 scale[4];
    SD_UNROLL for (int half = 0; half < 2; ++half) {
      if (kNorm) load_matrices(scale, Panel<Format>{stage}.norm(4 * half + lane / 8));
      SD_UNROLL for (int t = 0; t < kTokenTiles; ++t)
        product.take_tokens(taken.x[half][t], Panel<Format>{stage}, t, 4 * half, scale);
    }
    decoder.read(taken.words, stage, panel);
    return taken;
  }

  SD_INLINE void refill(char* stage) {
    loader.request_inputs(stage, left > kStages, loader.step);
    loader.request_weights(stage, left > kStages);
    commit_copies();
    if ((oldest_at += kStageBytes) == kStages * kStageBytes) oldest_at = 0;
  }

  SD_INLINE void finish(const Taken& taken, Product& product) const {
    SD_UNROLL for (int word = 0; word < 4; ++word) {
      SD_UNROLL for (int r = 0; r < kRowTiles; ++r) {
        u32 w[4];
        taken.words.fragment(w, r, word);
        SD_UNROLL for (int t = 0; t < kTokenTiles; ++t)
          mma(product.sums[r][t], w, taken.x[word / 2][t][word % 2 * 2],
              taken.x[word / 2][t][word % 2 * 2 + 1]);
      }
    }
  }

  SD_INLINE void prefetch_upcoming() const {
    const Upcoming& next = p.upcoming;
    if (lane == 0 && int(blockIdx.x) < next.blocks)
      prefetch_to_l2(next.start + i64(blockIdx.x) * next.stride + warp * next.warp_bytes, next.warp_bytes);
  }

 private:
  SD_INLINE const char* start_of(int tile) const {
    return p.tiles + i64(lesser(tile, tiles - 1)) * Format::kStride;
  }
};
