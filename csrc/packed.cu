// skinny.cu on packed weights, which become BF16 again in registers. With the same rows and warps, both give the same bits.
//
// Eight weights take nine integer operations: a rotation, two masks, two sums and four permutations.
//
// Before the PDL wait: the rings are filled with weights, and the first tile's bases and outliers are loaded.
#include <accumulator.cuh>
#include <packing.cuh>
#include <panels.cuh>

struct Params {
  Operands operands;
  PackedTiles tiles;
};

constexpr int kRowTiles = ceil_div(kRows, 16), kEights = ceil_div(kRows, 8);
constexpr int kStageBytes = kPackedBytes + (kTokens + kNorm) * kRowBytes, kRingBytes = kStages * kStageBytes;
static_assert(kThreads == kWarps * 32 && kSharedBytes == kWarps * (kRingBytes + kPlaneFloats * sizeof(float) + kStages * 8));

// What a lane needs of a tile beside its panels. It is loaded a tile ahead.
struct Heading {
  Vector<u32, 2> bases;
  u32 outliers[kHeld];

  SD_INLINE Heading(const PackedTiles& tiles, int tile, int lane) {
    bases = load<2>(reinterpret_cast<const u32*>(tiles.bases(tile)) + lane / 4 * 2);
    SD_UNROLL for (int i = 0; i < kHeld; ++i) outliers[i] = tiles.outliers(tile)[32 * i + lane];
  }
};

// A warp walks its tile's outliers 32 at a time, one in each lane. Beyond the kHeld that came with the heading, it waits for each 32.
struct Unpacker {
  const int lane;
  const u32* const listed;
  Heading heading;
  int passed = 0;

  SD_INLINE Unpacker(const Heading& heading, const u32* listed, int lane) : lane(lane), listed(listed), heading(heading) {}

  SD_INLINE void advance() {
    SD_UNROLL for (int i = 1; i < kHeld; ++i) heading.outliers[i - 1] = heading.outliers[i];
    // The shuffle ends the load here. Were it left pending, each panel would also wait for the next tile's heading.
    if (++passed >= kHeld) heading.outliers[0] = __shfl_sync(~0u, listed[32 * passed + lane], lane);
  }

  SD_INLINE void mend(u32 (&highs)[8], u32 unit) {
    for (;; advance()) {
      const u32 own = Outlier{heading.outliers[0]}.unit();
      const u32 due = __ballot_sync(~0u, own == unit || (lane == 31 && own < unit));  // the last lane tells when all 32 are past
      if (!due) break;
      SD_NO_UNROLL for (u32 left = __ballot_sync(~0u, own == unit); left; left &= left - 1) {
        const Outlier outlier{__shfl_sync(~0u, heading.outliers[0], __ffs(left) - 1)};
        const u32 flips = outlier.lane() == lane ? outlier.flips() : 0;
        SD_UNROLL for (int word = 0; word < 8; ++word) highs[word] ^= outlier.word() == word ? flips : 0;
      }
      if (!(due >> 31)) break;
    }
  }

  // Rows past kRows are whatever follows in the stage. They only reach sums that are dropped.
  SD_INLINE void add(Accumulator<kRowTiles, 1>& accumulator, char* stage, int panel) {
    Vector<u32, 4> lows[2 * kRowTiles] = {};
    Vector<u32, 2> codes[kEights];
    SD_UNROLL for (int i = 0; i < kEights; ++i) {
      codes[i] = load<2>(reinterpret_cast<const u32*>(stage + kLowBytes) + (i * 32 + lane) * 2);
      lows[i] = load<4>(reinterpret_cast<const u32*>(stage) + (i * 32 + lane) * 4);
    }
    u32 x[2][kTokenTiles][4], scale[4];
    SD_UNROLL for (int half = 0; half < 2; ++half) {
      if (kNorm) load_matrices(scale, tokens_of(stage).norm(4 * half + lane / 8));
      SD_UNROLL for (int t = 0; t < kTokenTiles; ++t) accumulator.take_tokens(x[half][t], tokens_of(stage), t, 4 * half, scale);
    }
    SD_UNROLL for (int r = 0; r < kRowTiles; ++r) {
      u32 highs[8] = {};
      SD_UNROLL for (int word = 0; word < 8; ++word)
        if (const int i = 2 * r + word / 4; i < kEights)
          highs[word] = codes_of(codes[i].at[word / 2 % 2], word % 2) + __byte_perm(heading.bases.at[i / 4], 0, i % 4 * 0x1111);
      mend(highs, Outlier::unit_at(panel, r));
      SD_UNROLL for (int word = 0; word < 4; ++word) {
        u32 w[4] = {};
        SD_UNROLL for (int j = 0; j < 4; ++j)
          if (2 * r + j % 2 < kEights) w[j] = __byte_perm(lows[2 * r + j % 2].at[word], highs[j % 2 * 4 + word], j < 2 ? 0x5140 : 0x7362);
        SD_UNROLL for (int t = 0; t < kTokenTiles; ++t)
          mma(accumulator.sums[r][t], w, x[word / 2][t][word % 2 * 2], x[word / 2][t][word % 2 * 2 + 1]);
      }
    }
  }

  // The tokens and the norm's weight follow as they would in a panel of BF16.
  static SD_INLINE Panel tokens_of(char* stage) { return {stage + kPackedBytes - kRows * kRowBytes}; }
};

extern "C" __global__ void __launch_bounds__(kThreads, kBlocksPerSm) sd_packed(const __grid_constant__ Params params) {
  const Operands& p = params.operands;
  release_if_chained(p);
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0), lane = threadIdx.x % 32;
  const int tiles = ceil_div(p.n, kColumns), panels = ceil_div(p.k, kPanelK), steps = ceil_div(panels - warp, kWarps);
  char* const ring = shared_memory() + warp * kRingBytes;
  float* const planes = reinterpret_cast<float*>(shared_memory() + kWarps * kRingBytes);
  Barrier* const landed = reinterpret_cast<Barrier*>(planes + kWarps * kPlaneFloats) + warp * kStages;
  if constexpr (kBulk) {
    if (lane < kStages) landed[lane].start(1);
    publish_barriers();
    __syncwarp();
  }

  const PanelLoader<32> loader(lane);
  int next_tile = steps ? blockIdx.x : tiles, next_step = 0;
  const auto request = [&](int stage, bool with_tokens) {
    char* const to = ring + stage * kStageBytes;
    const int panel = next_step * kWarps + warp;
    const char* const from = params.tiles.panels(next_tile) + panel * kPackedBytes;
    if constexpr (kBulk) {
      if (lane == 0) landed[stage].arrive_expecting(kPackedBytes), copy_bulk(to, from, kPackedBytes, landed[stage], kBulk == 2);
    } else {
      SD_UNROLL for (int at = 0; at < kPackedBytes; at += 512)
        if (at + 512 <= kPackedBytes || at + lane * 16 < kPackedBytes) copy_async(to + at + lane * 16, from + lane * 16 + at, true);
    }
    loader.request_norm(p, Unpacker::tokens_of(to).start, panel);
    if (with_tokens) loader.request_tokens(p, Unpacker::tokens_of(to).start, panel);
    if (++next_step == steps) next_step = 0, next_tile += gridDim.x;
  };

  Heading heading(params.tiles, lesser(blockIdx.x, tiles - 1), lane);
  int filled = 0;
  SD_NO_UNROLL for (; filled < kStages && next_tile < tiles; ++filled) request(filled, false);
  wait_then_release(p);
  SD_UNROLL for (int stage = 0, step = 0; stage < kStages; ++stage, step = step + 1 == steps ? 0 : step + 1) {
    if (stage < filled) loader.request_tokens(p, Unpacker::tokens_of(ring + stage * kStageBytes).start, step * kWarps + warp);
    commit_copies();
  }

  int stage = 0, phase = 0;
  for (int tile = blockIdx.x; tile < tiles; tile += gridDim.x) {
    const Epilogue<kThreads> epilogue(p, tile * kColumns, p.n, threadIdx.x);
    Accumulator<kRowTiles, 1> accumulator(0, lane);
    Unpacker unpacker(heading, params.tiles.outliers(tile), lane);
    heading = Heading(params.tiles, tile + gridDim.x < tiles ? tile + gridDim.x : tile, lane);
    SD_NO_UNROLL for (int step = 0; step < steps; ++step) {
      wait_for_copies<kStages - 1>();
      if constexpr (kBulk) landed[stage].wait(phase);
      __syncwarp();
      unpacker.add(accumulator, ring + stage * kStageBytes, step * kWarps + warp);
      __syncwarp();
      if (next_tile < tiles) request(stage, true);
      commit_copies();
      if (++stage == kStages) stage = 0, ++phase;
    }
    if (tile != blockIdx.x) __syncthreads();  // the previous tile's planes have been read
    accumulator.write(planes + warp * kPlaneFloats);
    __syncthreads();
    epilogue.finish<kWarps>(p, [&](int i) { return planes + i * kPlaneFloats; });
  }
}
