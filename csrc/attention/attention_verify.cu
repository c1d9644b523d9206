// Attention for kWidth tokens of each sequence, which attention_append.cu has put into its pages. The keys
// and values are read once for all of them.
//
// A block owns one split of the context for up to 8 kTeamWarps queries of one key head, token after token.
// The warps of a team take eight queries each, and share a tile. A stage has a tile for each of the kTeams
// teams: their keys, and in the next stage their values. With kSplits > 1, attention_merge.cu finishes.
//
// Unless kCausal, a row sees all of its sequence's rows. Those with a negative slot come last and give zeros.
//
// Before the PDL wait: slots, positions, the page table and old keys and values, as in attention_decode.cu.
#include <attention/softmax.cuh>

constexpr int kTeams = kThreads / 32 / kTeamWarps, kQueries = 8 * kTeamWarps;
constexpr int kQueryBlocks = ceil_div(kWidth * kGroup, kQueries), kChunks = kDim / 8;
constexpr int kStageTokens = kTeams * kTile, kStageBytes = kTeams * kTileBytes;
static_assert(kRun % kTeams == 0 && kWidth <= 32 && kStages >= 2);
static_assert(kSharedBytes >= kStages * kStageBytes + kQueries * kPitch);
static_assert(kSharedBytes >= kTeams * kQueries * kPartialPitch * sizeof(float));

// The stages of one split. Each thread copies its share of them all.
struct Stream {
  const Params& p;
  const Share share;
  const int slot, kv_head, seen, end;  // the tokens that some row sees
  const int first = seen / kTile * kTile + share.split * kRun * kTile;
  int requested = 0, pages = 0;

  SD_INLINE int token_of(int stage) const {
    constexpr int kInRun = kRun / kTeams;
    return first + stage / 2 / kInRun * share.splits * kRun * kTile + stage / 2 % kInRun * kStageTokens;
  }

  static SD_INLINE char* place_of(int stage) { return shared_memory() + stage % kStages * kStageBytes; }

  // Each lane looks up the page of one of the next 32 tiles. What no row sees becomes zeros.
  SD_INLINE void request() {
    constexpr int kLookedUp = 2 * 32 / kTeams;  // stages
    const int start = token_of(requested), lane = threadIdx.x % 32;
    if (start < end) {
      const int ahead = token_of(requested + lane / kTeams * 2) + lane % kTeams * kTile;
      if (requested % kLookedUp == 0) pages = page_of(p, slot, lesser(ahead, end - 1));
      const int team = threadIdx.x / 32 / kTeamWarps, tile = start + team * kTile;
      const int page = __shfl_sync(~0u, pages, requested % kLookedUp / 2 * kTeams + team);
      const Element* const from = (requested % 2 ? p.values : p.keys) + offset_of(p, page, kv_head, tile);
      char* const to = place_of(requested) + team * kTileBytes;
      SD_UNROLL for (int i = 0; i < kTile * kChunks; i += 32 * kTeamWarps) {
        const int chunk = i + threadIdx.x % (32 * kTeamWarps), token = chunk / kChunks;
        if (token < kTile)
          copy_async(to + token * kPitch + chunk % kChunks * 16, from + chunk_offset(chunk),
                     (!kHides || tile + token >= seen) && tile + token < end);
      }
    }
    commit_copies(), ++requested;
  }

  // The place of the stage before is free once all threads are here.
  SD_INLINE const char* landed(int stage) {
    wait_for_copies<kStages - 2>();
    __syncthreads();
    request();
    return place_of(stage) + threadIdx.x / 32 / kTeamWarps * kTileBytes;
  }
};

extern "C" __global__ void __launch_bounds__(kThreads, 512 / kThreads)
    sd_attention_verify(const __grid_constant__ Params p) {
  release_dependents();
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32 % kTeamWarps;
  const int team = threadIdx.x / 32 / kTeamWarps;
  const Share share(p);
  if (share.is_spare()) return;
  const int kv_head = u32(share.heads) / kQueryBlocks;
  const int first_query = u32(share.heads) % kQueryBlocks * kQueries;
  const int first_row = share.sequence * kWidth, slot = p.slots[first_row], old = p.positions[first_row];
  const int live = __popc(__ballot_sync(~0u, lane < kWidth && p.slots[first_row + lane] >= 0));
  // Calls visit(query in the block, row, head, column) for each run of `length` elements.
  const auto for_each_run = [&](int length, auto visit) {
    SD_UNROLL for (int first = 0; first < kQueries * kDim; first += kThreads * length) {
      const int i = first + threadIdx.x * length, query = first_query + i / kDim;
      if (i < kQueries * kDim && query < kWidth * kGroup)
        visit(i / kDim, first_row + query / kGroup, kv_head * kGroup + query % kGroup, i % kDim);
    }
  };
  if (slot < 0 || share.split >= busy_splits(old, share.splits)) {
    wait_for_producer();
    if (kSplits == 1)
      for_each_run(4, [&](int, int row, int head, int column) { HeadOutput(p, row, head, column).clear(); });
    return;
  }

  Stream stream{p, share, slot, kv_head, first_seen(old), old + live};
  while (stream.requested < kStages - 1 && stream.token_of(stream.requested) + kStageTokens <= old)
    stream.request();
  wait_for_producer();
  char* const queries = shared_memory() + kStages * kStageBytes;
  for_each_run(8, [&](int query, int row, int head, int column) {
    copy_async(queries + query * kPitch + column * sizeof(Element),
               p.queries + (i64(row) * p.kv_heads * kGroup + head) * kDim + column, row < first_row + live);
  });
  while (stream.requested < kStages - 1) stream.request();
  commit_copies(), wait_for_copies<0>();

  int firsts[2], ends[2];  // the tokens that each of the lane's queries sees
  SD_UNROLL for (int h = 0; h < 2; ++h) {
    const int position = old + lesser((first_query + warp * 8 + lane % 4 * 2 + h) / kGroup, live - 1);
    firsts[h] = first_seen(position), ends[h] = kCausal ? position + 1 : stream.end;
  }
  const int last_query = kWidth * kGroup - 1 - first_query;
  const char* const own = queries + lesser(warp * 8 + lane % 8, last_query) * kPitch;
  Softmax softmax;
  SD_NO_UNROLL for (int stage = 0; stream.token_of(stage) < stream.end; stage += 2) {
    const int tile = stream.token_of(stage) + team * kTile;
    u32 words[4];
    const auto query = [&](int s) {
      if (s % 2 == 0) load_matrices(words, own + lesser(2 * s + lane / 8, kChunks - 1) * 16);
      return words + s % 2 * 2;
    };
    softmax.score(p, stream.landed(stage), kTile - 1, query,
                  [&](int at, int h) { return (!kHides || tile + at >= firsts[h]) && tile + at < ends[h]; });
    softmax.gather(stream.landed(stage + 1), kTile - 1);
  }
  __syncthreads();
  float* const sums = reinterpret_cast<float*>(shared_memory());
  softmax.write(sums + (team * kQueries + warp * 8) * kPartialPitch, 8);
  __syncthreads();

  for_each_run(4, [&](int query, int row, int head, int column) {
    const Joined<kTeams> joined(sums + query * kPartialPitch, kQueries * kPartialPitch, column);
    if (kSplits > 1) return joined.write_partial(partial_of(p, row, head, share.split), column);
    const HeadOutput output(p, row, head, column);
    row < first_row + live ? output.write(joined.sum) : output.clear();
  });
}
