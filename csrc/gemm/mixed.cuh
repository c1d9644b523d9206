// A mixed-input projection: quantized weights, 16-bit tokens, and warps that each have one job. mixed.cu and
// mixed_wide.cu bring the product.
//
// Expanding takes about as long as reading, so the *workers* do nothing else. They form kDepth groups, each
// of which takes one panel of every stage. kStagers warps prepare the tokens, and two more fill the ring.
//
// A cluster of kSplits blocks owns one tile, and each block a stretch of its K. Or a block owns kTurns tiles,
// and the stream runs on from one into the next.
//
// Before the PDL wait: the ring is filled with weights. In our own chain the release comes once `lead` stages
// are left to request. The next kernel's first requests then fill the gap at this one's end, and hold up none
// of this one's. Fetching codes to L2 ahead of the ring measures slower.
//
// Assumes that a row of codes is whole lines.
#pragma once

#include <gemm/mixed_requests.cuh>
#include <gemm/mixed_tokens.cuh>

constexpr int kRowTiles = ceil_div(kRows, 16 * kRowWarps);
using Product = Accumulator<kRowTiles, kRowWarps>;

// A worker's share of a stage.
struct Staged {
  const int own, first, lane;
  const int words_at = place_of(lane % 8, lane / 8), sixteen_at = place_of(lane / 4, lane % 4);
  const int tokens_at[2] = {tokens_place(0), tokens_place(8)};
  const char *stage, *scales;
  int index;

  SD_INLINE Staged(int own, int first, int lane) : own(own), first(first), lane(lane) {}
  SD_INLINE void move_to(const char* start, int along_k) {
    stage = start, scales = start + kScalesAt, index = kDepth == 1 ? along_k : own;
  }

  SD_INLINE void words(u32 (&to)[4], int eight) const {
    load_matrices(to, stage + words_at + eight * 8 * kCodeLine);
  }
  SD_INLINE void sixteen(u32 (&to)[4], int eight, int half) const {
    load_pairs(to, stage + (sixteen_at ^ 64 * half) + eight * 8 * kCodeLine);
  }
  SD_INLINE const char* plain(int row, int chunk) const {
    return stage + place_in_lines<128, kPlainRows>(0, row, own * kInputBytes + chunk * 16);
  }
  SD_INLINE void tokens(u32 (&to)[4], int t, int step) const {
    load_matrices(to, stage + (tokens_at[step / 2] ^ step % 2 * 64) + t * 8 * 128);
  }

 private:
  SD_INLINE int place_of(int row, int i) const {
    return pinned(place_in_lines<kCodeLine, kRows>(0, first + row, own * kCodeBytes + i * 16));
  }
  SD_INLINE int tokens_place(int chunk) const {
    return pinned(token_at(own, lesser(lane % 8, kTokenRows - 1), chunk + lane / 8));
  }
};

// Multiply::add<Eight, kStepsAFactor>(product, panel) adds a panel's product, unscaled if kStepsAFactor is 0.
// A row then has one factor, which is applied at the end.
template <typename Multiply, typename Eight, int kStepsAFactor>
SD_INLINE void multiply_tile(Walk& walk, Staged& panel, Product& product) {
  walk.for_each_stage([&](int along_k) {
    panel.move_to(walk.stage(), along_k);
    walk.signals.ready[walk.slot].wait(walk.phase);
    Multiply::template add<Eight, kStepsAFactor>(product, panel);
    if (!kStepsAFactor && along_k + 1 == walk.end) {
      SD_UNROLL for (int i = 0; i < Product::kWarpRows / 8; ++i) {
        Eight eight;
        eight.read(panel, i);
        SD_UNROLL for (auto& sums : product.sums[i / 2])
          SD_UNROLL for (int j = 0; j < 2; ++j) sums[i % 2 * 2 + j] *= eight.factor(0);
      }
    }
    walk.signals.spent[walk.slot].arrive();
  });
}

template <typename Multiply>
SD_INLINE void work(Walk& walk, int warp, int lane, Weighting weighting) {
  constexpr int kStepsAFactor = Weights::kOneFactor ? 0 : Weights::kStepsAFactor;
  const int group = warp / kRowWarps, row_warp = warp % kRowWarps;
  float* const planes = reinterpret_cast<float*>(shared_memory() + kPlanesAt);
  float* const plane = planes + group * kPlaneFloats;
  Staged panel(group, Product::kWarpRows * row_warp, lane);
  walk.for_each_tile([&](Span span, int turn) {
    const Epilogue<kWorkers * kSplits, Term> epilogue(walk.p, span, walk.rank * kWorkers + threadIdx.x);
    Product product(row_warp, lane, weighting);
    if (kPlainParts && span.plain) multiply_tile<Multiply, PlainEight<Weights>, 0>(walk, panel, product);
    else multiply_tile<Multiply, Weights::Eight, kStepsAFactor>(walk, panel, product);

    if (kTurns == 1 || turn > 0) sync_threads<kWorkers>();  // what was in the planes' place has been read
    product.write_sums(plane);
    SD_UNROLL for (int first = 0; first < kNorm * kTokens; first += 32 * kRowWarps)
      if (const int token = first + 32 * row_warp + lane; token < kTokens)
        plane[token * kPlanePitch + kRows] = walk.first < walk.end ? walk.signals.squares[group][token] : 0;
    epilogue.template finish_in_cluster<kSplits, kDepth>(walk.p, planes, [] { sync_threads<kWorkers>(); });
  });
  if (kSplits > 1) cluster_arrive(), cluster_wait();  // no block leaves while its planes may be read
}

template <typename Multiply>
SD_INLINE void project(const Params& p) {
  Walk walk{p.operands};
  const bool is_spare = int(blockIdx.x) / kSplits >= walk.owners;
  if (is_spare || walk.all_stages() - kStages <= p.lead) release_if_chained(p.operands);
  if (is_spare) {
    // The next kernel's blocks find their places about now. On an SM that is free, two would, and be slow.
    wait_for_producer();
    if (kTurns > 1) __nanosleep(1000 * (kTurns - 1));
    return;
  }
  const int lane = threadIdx.x % 32;
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);  // which tells the compiler that it is uniform
  if (Signals& signals = walk.signals; warp == 0) {
    if (lane < kParts + 1 + kNorm)
      prefetch_map(lane < kParts ? p.weight[lane] : lane == kParts ? p.x : p.norm);
    if (lane < kStages) {
      signals.tokens_in[lane].start(1 + kNorm), signals.spent[lane].start(kWorkers);
      signals.ready[lane].start(1 + 2 * 32 + 32 * kStagers);  // the codes, the scales and the tokens
    }
    publish_barriers();
  }
  __syncthreads();

  const int helper = warp - kWorkerWarps;
  if (helper == kStagers + 1) return request_scales(walk, lane);
  if (helper == kStagers) {
    if (is_elected()) request_lines(p, walk);
    return;
  }
  const Weighting weighting(p.operands);
  wait_then_release(p.operands);
  if (helper < 0) return work<Multiply>(walk, warp, lane, weighting);
  if (helper == kStagers - 1 && is_elected()) request_first_tokens(p, walk);
  __syncwarp();
  prepare_tokens<Multiply::kOnWgmma>(walk, Stager(helper, lane, weighting));
}
