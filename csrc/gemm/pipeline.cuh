// A projection that the copy engine (TMA) feeds. stream.cu and wide.cu bring the product.
//
// A cluster of kSplits blocks owns one tile, and each block a stretch of its K. A tile lies within one
// weight. A *stage* of the ring holds kDepth panels. The last warp only requests weights, and keeps kWindow
// stages in flight: enough to fill the memory bus, and few enough that the kernel before, which shares the
// SM, still gets its loads back quickly.
// The other warps form kSlices groups, which take the stages in turn.
//
// Before the PDL wait: the ring is filled with weights. Assumes k % 64 == 0.
#pragma once

#include <gemm/projection.cuh>

struct Params {
  Operands operands;
  int first_tile[kMaxParts + 1];  // of each part; then the number of tiles
  TensorMap weight[kMaxParts], norm, x;
};

constexpr int kWorkers = kThreads - 32, kGroupWarps = kWorkers / 32 / kSlices;
constexpr int kHalfBytes = kDepth * kColumns * kRowBytes, kTokenBytes = kDepth * kTokens * kRowBytes;
constexpr int kTokensAt = kHalves * kHalfBytes, kNormAt = kTokensAt + kTokenBytes,
              kNormBytes = kNorm * kDepth * kRowBytes;

struct Barriers {
  Barrier weights_in[kStages], tokens_in[kStages], spent[kStages];
};

constexpr int kBarriersAt = kSharedBytes - sizeof(Barriers);
static_assert(kStageBytes >= kNormAt + kNormBytes && kStages <= 32 && kSlices <= kStages);
static_assert(kBarriersAt >= kStages * kStageBytes && kBarriersAt >= kSlices * kPlaneFloats * sizeof(float));

// One panel of a stage. A box holds its panels one after the other, and the engine swizzles a row's chunks by
// its address.
struct Panel {
  using Format = Weights;
  static_assert(Format::kKind == Kind::kPlain, "boxes hold 16-bit rows");
  int stage_at, index;

  SD_INLINE char* chunk_of(int box_at, int row, int chunk) const {
    const u32 at = stage_at + box_at + row * kRowBytes;
    return shared_memory() + (at | ((at >> 3 ^ chunk << 4) & 0x70));
  }
  SD_INLINE char* weights(int first, int row, int chunk) const {
    const bool up = kGated && first + row >= kColumns;
    return chunk_of(up ? kHalfBytes - kColumns * kRowBytes : 0, index * kColumns + first + row, chunk);
  }
  SD_INLINE char* tokens(int first, int row, int chunk) const {
    return chunk_of(kTokensAt, index * kTokens + first + row, chunk);
  }
  SD_INLINE char* norm(int chunk) const { return chunk_of(kNormAt, index, chunk); }
};

// A block's share of the work, and its requests. Step i uses stage i % kStages, in phase i / kStages of that
// stage's barriers.
struct Feed {
  const Params& p;
  Barriers& barriers = *reinterpret_cast<Barriers*>(shared_memory() + kBarriersAt);
  int part = 0, first_row, first_step, steps;

  SD_INLINE Feed(const Params& p, int tile, int rank) : p(p) {
    SD_UNROLL for (int i = 1; i < (kGated ? 1 : kParts); ++i) part += tile >= p.first_tile[i];
    first_row = (tile - p.first_tile[part]) * kColumns;
    const int all = ceil_div(p.operands.k, kPanelK * kDepth);
    first_step = all * rank / kSplits, steps = all * (rank + 1) / kSplits - first_step;
  }

  SD_INLINE void start(int lane) const {
    if (lane < kHalves + 1 + kNorm)
      prefetch_map(lane < kHalves ? p.weight[part + lane] : lane == kHalves ? p.x : p.norm);
    if (lane < kStages)
      barriers.weights_in[lane].start(1), barriers.tokens_in[lane].start(1),
          barriers.spent[lane].start(kGroupWarps);
    publish_barriers();
  }

  SD_INLINE void request_weights(int step) const {
    char* const stage = shared_memory() + step % kStages * kStageBytes;
    Barrier& landed = barriers.weights_in[step % kStages];
    landed.arrive_expecting(kHalves * kHalfBytes + kNormBytes);
    SD_UNROLL for (int half = 0; half < kHalves; ++half)
        copy_box(stage + half * kHalfBytes, p.weight[part + half], first_row, (first_step + step) * kDepth,
                 landed, true);
    if (kNorm) copy_box(stage + kNormAt, p.norm, 0, (first_step + step) * kDepth, landed);
  }

  SD_INLINE void request_tokens(int step) const {
    Barrier& landed = barriers.tokens_in[step % kStages];
    landed.arrive_expecting(kTokenBytes);
    copy_box(shared_memory() + step % kStages * kStageBytes + kTokensAt, p.x, 0, (first_step + step) * kDepth,
             landed);
  }

  // The tokens of the first round are left to the workers, so that this thread need not wait for the producer
  // until then.
  SD_INLINE void stream() const {
    SD_NO_UNROLL for (int step = 0; step < steps; ++step) {
      if (const int old = step - kWindow; kWindow < kStages && old >= 0)
        barriers.weights_in[old % kStages].wait(old / kStages);
      if (step == kStages) wait_for_producer();
      if (step >= kStages) barriers.spent[step % kStages].wait(step / kStages - 1), request_tokens(step);
      request_weights(step);
    }
  }

  template <typename Accumulator>
  SD_INLINE void consume(Accumulator& accumulator, int slice, int lane) const {
    SD_NO_UNROLL for (int step = slice; step < steps; step += kSlices) {
      const int stage = step % kStages, phase = step / kStages;
      // A barrier tells only two phases apart, so a stage that another group had last must be seen to be
      // spent.
      if (kStages % kSlices && phase > 0) barriers.spent[stage].wait(phase - 1);
      barriers.weights_in[stage].wait(phase), barriers.tokens_in[stage].wait(phase);
      SD_UNROLL for (int index = 0; index < kDepth; ++index)
          accumulator.add(Panel{stage * kStageBytes, index});
      __syncwarp();
      if (lane == 0) barriers.spent[stage].arrive();
    }
  }
};

template <typename Accumulator>
SD_INLINE void project(const Params& p) {
  release_if_chained(p.operands);
  const int tile = blockIdx.x / kSplits, rank = blockIdx.x % kSplits, lane = threadIdx.x % 32;
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);  // which tells the compiler that it is uniform
  if (tile >= p.first_tile[kMaxParts]) return wait_for_producer();
  const Feed feed(p, tile, rank);
  if (warp == 0) feed.start(lane);
  __syncthreads();

  if (warp == kWorkers / 32) {
    if (lane == 0) feed.stream();
    return;
  }
  const Operands& operands = p.operands;
  const int first = operands.first_column[feed.part] + feed.first_row;
  const int end = feed.part + 1 < (kGated ? 1 : kParts) ? operands.first_column[feed.part + 1] : operands.n;
  const Weighting weighting(operands);
  wait_then_release(operands);
  if (lane == 0)
    SD_NO_UNROLL for (int step = warp; step < lesser(feed.steps, kStages); step += kWorkers / 32)
        feed.request_tokens(step);
  __syncwarp();
  const Epilogue<kWorkers * kSplits, Term> epilogue(operands, {first, end}, rank * kWorkers + threadIdx.x);
  Accumulator accumulator(warp % kGroupWarps, lane, weighting);
  feed.consume(accumulator, warp / kGroupWarps, lane);

  sync_threads<kWorkers>();  // the planes take the ring's place
  float* const planes = reinterpret_cast<float*>(shared_memory());
  accumulator.write(planes + warp / kGroupWarps * kPlaneFloats);
  epilogue.template finish_in_cluster<kSplits, kSlices>(operands, planes, [] { sync_threads<kWorkers>(); });
  if (kSplits > 1) cluster_arrive(), cluster_wait();  // no block leaves while its planes may be read
}
