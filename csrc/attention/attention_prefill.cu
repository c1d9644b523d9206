// Causal attention for a long prefill pass on sm_90a, after kernels/attention_prefill.py has turned the
// queries and appended the keys and values.
//
// A block's 128 rows are kTokens tokens of kPack heads that share their keys. Each of its two warpgroups
// holds 64 rows' queries in registers: read from shared memory, they would leave too little of its bandwidth
// for tiles of one page. Neither group waits for the other, so one's softmax runs beside the other's
// products. Making them take turns measures slower.
//
// A ring holds the tiles' keys and values in turn, those of the old context first. There are no registers
// for a warp that would only copy, so the last warp to leave a stage requests its next box.
#include <common/common.cuh>
#include <attention/products.cuh>

struct Params {
  TensorMap paged[2], own[2];  // keys and values: in the pools, and those of this pass
  Element* out;                // which holds the queries
  const Element* gates;
  const int *table, *segments, *chunks;
  i64 gate_stride, table_stride;
  int tokens;
  float scale;
};

constexpr int kTile = 64, kWarps = kThreads / 32, kTokens = 16 * kWarps / kPack;
constexpr int kPanelBytes = kTile * 128, kBoxBytes = kDim / 64 * kPanelBytes;

struct Signals {
  Barrier landed[kStages];
  u32 readers[kStages];
};

static_assert(kWarps == 8 && kTokens <= kTile && 4 <= kStages && kStages <= kWarps);
static_assert(kSharedBytes >= kStages * kBoxBytes + sizeof(Signals));

SD_INLINE Signals& signals() { return *reinterpret_cast<Signals*>(shared_memory() + kStages * kBoxBytes); }
SD_INLINE char* place_of(u32 box) { return shared_memory() + box % kStages * kBoxBytes; }

SD_INLINE char* landed(u32 box) {
  signals().landed[box % kStages].wait(box / kStages);
  return place_of(box);
}

// A block's part of a chunk of operands.PrefillMetadata. Those with the most tiles come first.
struct Work {
  static constexpr int kPacks = kHeads / kPack, kBlocks = kPacks * kTile / kTokens;
  const Params& p;
  const u32 block = gridDim.x - 1 - blockIdx.x;
  const int* const chunk = p.chunks + block / kBlocks * 2;
  const int* const segment = p.segments + 6 * chunk[0];
  const int start = segment[0], length = segment[1], position = segment[2], slot = segment[3];
  const int head = block % kPacks * kPack, offset = chunk[1] + block % kBlocks / kPacks * kTokens;
  const int old_tiles = ceil_div(position, kTile), tiles = old_tiles + offset / kTile + 1;

  // Of this lane's two rows.
  SD_INLINE int row(int half) const { return threadIdx.x / 32 * 16 + 8 * half + threadIdx.x % 32 / 4; }
  SD_INLINE int token_of(int half) const { return offset + row(half) / kPack; }
  SD_INLINE int head_of(int half) const { return head + row(half) % kPack; }
  SD_INLINE Element* out(int half) const {
    return p.out + (i64(start + token_of(half)) * kHeads + head_of(half)) * kDim + threadIdx.x % 4 * 2;
  }

  // How many of a tile's tokens are this sequence's, and how many of them a row sees. Either may exceed it.
  SD_INLINE int filled(int tile) const {
    return tile < old_tiles ? position - tile * kTile : length - (tile - old_tiles) * kTile;
  }
  SD_INLINE int seen(int tile, int half) const {
    return tile < old_tiles ? filled(tile) : token_of(half) % kTile + 1;
  }

  SD_INLINE void request(int box) const {
    const int tile = box / 2, kv_head = head / (kHeads / kKvHeads);
    if (tile >= tiles) return;
    const bool old = tile < old_tiles;
    const int first = old ? (p.table[slot * p.table_stride + tile] * kKvHeads + kv_head) * kTile
                          : kv_head * p.tokens + start + (tile - old_tiles) * kTile;
    Barrier& barrier = signals().landed[box % kStages];
    barrier.arrive_expecting(kBoxBytes);
    copy_box(place_of(box), (old ? p.paged : p.own)[box % 2], first, 0, barrier);
  }

  // This warp has read the tile's keys, and the values before them.
  SD_INLINE void leave(int tile) const {
    if (threadIdx.x % 32 == 0 && atomicAdd(&signals().readers[tile % kStages], 1u) % kWarps == kWarps - 1) {
      if (tile) request(2 * tile - 1 + kStages);
      request(2 * tile + kStages);
    }
    __syncwarp();
  }
};

// What follows a sequence's last token may be NaN, which a weight of zero would not hide. Each warp clears it
// all, and so waits for no other.
SD_INLINE void clear_from(int first, char* values) {
  const int lane = threadIdx.x % 32;
  if (lane / 8 < kDim / 64)
    SD_NO_UNROLL for (int row = first; row < kTile; ++row)
        store(reinterpret_cast<u32*>(values + lane / 8 * kPanelBytes + row * 128) + lane % 8 * 4,
              Vector<u32, 4>{});
  publish_to_engines();
  __syncwarp();
}

// The online softmax of a lane's two rows. Its i-th score or sum is of row i / 2 % 2.
struct Rows {
  float peaks[2] = {-1e30f, -1e30f}, totals[2] = {}, sums[kDim / 2] = {};

  SD_INLINE void weigh(u32 (&weights)[4][4], float (&scores)[32], float scale) {
    float shrinks[2];
    SD_UNROLL for (int half = 0; half < 2; ++half) {
      float top = peaks[half];
      SD_UNROLL for (int i = 2 * half; i < 32; i += 4) top = fmaxf(top, fmaxf(scores[i], scores[i + 1]));
      top = lane_max<1, 4>(top);
      shrinks[half] = power_of_two((peaks[half] - top) * scale);
      peaks[half] = top, totals[half] *= shrinks[half];
    }
    SD_UNROLL for (int i = 0; i < 16; ++i) {
      const auto weight = [&](int j) { return power_of_two(fmaf(scores[j], scale, -peaks[i % 2] * scale)); };
      const float low = weight(2 * i), high = weight(2 * i + 1);
      weights[i / 4][i % 4] = pack_pair(low, high), totals[i % 2] += low + high;
    }
    if (__ballot_sync(~0u, shrinks[0] != 1 || shrinks[1] != 1))  // seldom, in a long context
      SD_UNROLL for (int i = 0; i < kDim / 2; ++i) sums[i] *= shrinks[i / 2 % 2];
  }

  SD_INLINE void write(const Work& work, int half) const {
    const float share = __fdividef(1.f, lane_sum<1, 4>(totals[half]));
    if (work.token_of(half) >= work.length) return;
    const Element* const gates = work.p.gates + (work.start + work.token_of(half)) * work.p.gate_stride +
                                 (2 * work.head_of(half) + 1) * kDim + threadIdx.x % 4 * 2;
    u32 pairs[kDim / 8], *const out = reinterpret_cast<u32*>(work.out(half));
    if (kGated)
      SD_UNROLL for (int i = 0; i < kDim / 8; ++i) pairs[i] = reinterpret_cast<const u32*>(gates)[4 * i];
    SD_UNROLL for (int i = 0; i < kDim / 8; ++i) {
      const auto result = [&](int j) {
        return sums[4 * i + 2 * half + j] * share * (kGated ? sigmoid(of_pair(pairs[i], j)) : 1.f);
      };
      out[4 * i] = pack_pair(result(0), result(1));
    }
  }
};

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    sd_attention_prefill(const __grid_constant__ Params p) {
  const Work work{p};
  if (work.offset >= work.length) return;
  if (threadIdx.x < kStages) signals().landed[threadIdx.x].start(1), signals().readers[threadIdx.x] = 0;
  publish_barriers();
  __syncthreads();
  if (threadIdx.x % 32 == 0 && threadIdx.x / 32 < kStages) work.request(threadIdx.x / 32);
  __syncwarp();

  u32 queries[kDim / 16][4] = {};
  SD_UNROLL for (int half = 0; half < 2; ++half)
    if (work.token_of(half) < work.length)
      SD_UNROLL for (int i = 0; i < kDim / 8; ++i)
          queries[i / 2][i % 2 * 2 + half] = reinterpret_cast<const u32*>(work.out(half))[4 * i];

  Rows rows;
  SD_NO_UNROLL for (int tile = 0; tile < work.tiles; ++tile) {
    float scores[32] = {};
    u32 weights[4][4];
    start_scores(scores, queries, landed(2 * tile));
    finish_wgmma(scores);
    char* const values = landed(2 * tile + 1);
    if (tile == work.old_tiles - 1 || tile == work.tiles - 1) {
      SD_UNROLL for (int i = 0; i < 32; ++i)
        if (i / 4 * 8 + int(threadIdx.x % 4) * 2 + i % 2 >= work.seen(tile, i / 2 % 2))
          scores[i] = negative_infinity();
      clear_from(work.filled(tile), values);
    }
    rows.weigh(weights, scores, p.scale);
    start_weighted_sum(rows.sums, weights, values);
    work.leave(tile);
    finish_wgmma(rows.sums);
  }
  SD_UNROLL for (int half = 0; half < 2; ++half) rows.write(work, half);
}
