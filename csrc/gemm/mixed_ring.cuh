// The ring of mixed.cuh: what a stage holds, its barriers, and the order in which every warp goes round.
#pragma once

#include <gemm/expanding.cuh>

struct Params {
  Operands operands;
  int lead;
  TensorMap weight[kMaxParts], norm, x;
};

constexpr int kWorkerWarps = kThreads / 32 - kStagers - 2, kWorkers = 32 * kWorkerWarps;
constexpr int kRowWarps = kWorkerWarps / kDepth;
using Tiles = MixedTiles<Weights>;
constexpr int kPlainRows = Tiles::kPlainRows;

// A stage holds codes, tokens, the norm's weight and scales. The first three are *lines* of one row each: the
// first line of every row, then the second, and so on. The engine swizzles a line's chunks by its address.
constexpr int kCodeBytes = kQuantizedK * Weights::kBits / 8, kCodeLine = lesser(kDepth * kCodeBytes, 128);
constexpr int kCodeLines = kDepth * kCodeBytes / kCodeLine;
constexpr int kTokenRows = kTokens <= 8 ? kTokens : 8 * kTokenTiles;
constexpr int kTokensAt = ceil_div(kRows * kDepth * kCodeBytes, 1024) * 1024;
constexpr int kNormAt = kTokensAt + kTokenRows * kDepth * kInputBytes;
constexpr int kScalesAt = kNormAt + kNorm * kDepth * kInputBytes;

template <int kLine, int kHeight>
SD_INLINE int place_in_lines(int start, int row, int byte) {
  const u32 at = start + (u32(byte) / kLine * kHeight + row) * kLine + u32(byte) % kLine;
  return at ^ (at >> 3 & (kLine - 16));
}
SD_INLINE int token_at(int panel, int token, int chunk) {
  return place_in_lines<128, kTokenRows>(kTokensAt, token, panel * kInputBytes + chunk * 16);
}

// What follows the ring and the planes.
struct Signals {
  // Every lane arrives for itself. That is no slower than one for its warp, and racecheck can follow it.
  Barrier tokens_in[kStages], ready[kStages], spent[kStages];
  float squares[kDepth][8 * kTokenTiles];
};

// With one turn, the planes take the ring's place.
constexpr int kSignalsAt = kSharedBytes - sizeof(Signals), kPlanesAt = kTurns > 1 ? kStages * kStageBytes : 0;
static_assert(kStaged && kStageBytes >= kScalesAt + Weights::kScaleBytes && kStageBytes % 1024 == 0);
static_assert(kSignalsAt >= kStages * kStageBytes && kSignalsAt >= kPlanesAt + 4 * kDepth * kPlaneFloats);
static_assert(kStages <= 32 && kRows % (8 * kRowWarps) == 0 && (kTurns == 1 || kSplits == 1));

// A block's share of the work, and one warp's way round the ring.
struct Walk {
  const Operands& p;
  const int owners = ceil_div(Tiles::tiles(p), kTurns);  // of tiles: blocks or clusters
  Signals& signals = *reinterpret_cast<Signals*>(shared_memory() + kSignalsAt);
  const int rank = blockIdx.x % kSplits, all = ceil_div(p.k, kQuantizedK * kDepth);
  const int first = all * rank / kSplits, end = all * (rank + 1) / kSplits;  // stages along K
  int slot = 0, phase = 0;                                                   // of that slot's barriers

  SD_INLINE char* stage() const { return shared_memory() + slot * kStageBytes; }

  // Calls visit(span, turn).
  template <typename Visit>
  SD_INLINE void for_each_tile(Visit visit) const {
    SD_NO_UNROLL for (int turn = 0; turn < kTurns; ++turn)
      if (const int tile = blockIdx.x / kSplits + turn * owners; kTurns == 1 || tile < Tiles::tiles(p))
        visit(Tiles::span(p, tile), turn);
  }

  SD_INLINE int all_stages() const {
    return (kTurns == 1 ? 1 : ceil_div(Tiles::tiles(p) - int(blockIdx.x), owners)) * (end - first);
  }

  // Calls visit(its place along K) for each stage of one tile.
  template <typename Visit>
  SD_INLINE void for_each_stage(Visit visit) {
    SD_NO_UNROLL for (int along_k = first; along_k < end; ++along_k) {
      visit(along_k);
      if (++slot == kStages) slot = 0, ++phase;
    }
  }

  SD_INLINE void request_tokens(const TensorMap& x, int along_k, int to_slot) const {
    Barrier& landed = signals.tokens_in[to_slot];
    landed.arrive_expecting(kNormAt - kTokensAt);
    copy_box(shared_memory() + to_slot * kStageBytes + kTokensAt, x, 0, 2 * kDepth * along_k, landed);
  }
};
