// One token of attention over paged keys and values: q/k norm, rotary, the cache write, softmax and the
// output gate.
//
// A block owns one split of the context for up to eight query heads of one key head. Each warp streams its
// own tiles, keys then values, through a ring of its own. With kSplits > 1, attention_merge.cu finishes.
//
// Before the PDL wait: slots, positions, the page table and old keys and values. So this kernel is for our
// own chain only, where no earlier node writes them. A row with a negative slot gives zeros and writes
// nothing else.
#include <attention/rotary.cuh>
#include <attention/softmax.cuh>

constexpr int kWarps = kRun, kHeads = lesser(kGroup, 8), kHeadTiles = ceil_div(kGroup, 8);
constexpr int kRingBytes = kStages * kTileBytes;
constexpr int kKeyRow = kHeads, kValueRow = kKeyRow + 1, kVectors = kValueRow + 1;  // after the q heads
static_assert(kThreads == kWarps * 32 && kSharedBytes == kWarps * kRingBytes + kVectors * kPitch);
static_assert(kWidth == 1 && kHeads * kPartialPitch * sizeof(float) <= kRingBytes);

// The heads that one warp prepares.
struct NewToken {
  static constexpr int kRounds = ceil_div(kVectors, kWarps);
  const int warp = threadIdx.x / 32;
  NewHead heads[kRounds];

  SD_INLINE NewToken(const Params& p, int row, int position) {
    const Angles angles(p, row, position);
    SD_UNROLL for (int r = 0; r < kRounds; ++r) {
      const int vector = r * kWarps + warp;
      const Role role = vector < kKeyRow ? Role::kQuery : vector == kKeyRow ? Role::kKey : Role::kValue;
      heads[r] = NewHead(p, angles, role);
    }
  }

  // Leaves them in shared memory; and k and v in the cache at `cached`, unless that is negative.
  SD_INLINE void prepare(const Params& p, int row, int kv_head, int first_in_group, char* vectors,
                         i64 cached) {
    SD_UNROLL for (int r = 0; r < kRounds; ++r) {
      const int vector = r * kWarps + warp,
                head = kv_head * kGroup + lesser(first_in_group + vector, kGroup - 1);
      heads[r].read(vector < kKeyRow    ? p.q + row * p.q_stride + head * kQueryPitch
                    : vector == kKeyRow ? p.k + row * p.k_stride + kv_head * kDim
                                        : p.v + row * p.v_stride + kv_head * kDim);
    }
    SD_UNROLL for (int r = 0; r < kRounds; ++r) heads[r].finish(p);
    SD_UNROLL for (int r = 0; r < kRounds; ++r) {
      const int vector = r * kWarps + warp;
      if (vector >= kVectors) break;
      heads[r].write(reinterpret_cast<Element*>(vectors + vector * kPitch));
      if (cached >= 0 && vector >= kKeyRow) heads[r].write((vector == kKeyRow ? p.keys : p.values) + cached);
    }
  }
};

extern "C" __global__ void __launch_bounds__(kThreads, 2)
    sd_attention_decode(const __grid_constant__ Params p) {
  release_dependents();
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  const Share share(p);
  if (share.is_spare()) return;
  const int split = share.split, splits = share.splits, row = share.sequence;
  const int kv_head = u32(share.heads) / kHeadTiles, first_in_group = u32(share.heads) % kHeadTiles * 8;
  const int heads = lesser(kHeads, kGroup - first_in_group), first_head = kv_head * kGroup + first_in_group;
  const int slot = p.slots[row], position = p.positions[row];
  if (slot < 0 || split >= busy_splits(position, splits)) {
    wait_for_producer();
    for (int i = threadIdx.x; kSplits == 1 && i < heads * kDim; i += kThreads)
      p.out[(i64(row) * p.kv_heads * kGroup + first_head) * kDim + i] = Element(0.f);
    return;
  }
  char* const ring = shared_memory() + warp * kRingBytes;
  char* const vectors = shared_memory() + kWarps * kRingBytes;
  const int new_tile = old_tiles(position), first_tile = split * kWarps + warp;
  const int seen = first_seen(position), origin = seen / kTile * kTile;

  // The ring takes a tile's keys, then its values. Each lane looks up the page of one of the next 32 tiles,
  // so that the stream seldom waits for the table. Stale rows, and those that are hidden, become zeros.
  const int stride = splits * kWarps * kTile;
  int next_token = origin + first_tile * kTile, requested = 0, pages = 0;
  bool values_next = false;
  const auto request = [&](int stage) {
    if (next_token < position && (!kHides || seen < position)) {
      if (!values_next && requested % 32 == 0)
        pages = page_of(p, slot, lesser(next_token + lane * stride, position));
      const int page = __shfl_sync(~0u, pages, requested % 32);
      const Element* from = (values_next ? p.values : p.keys) + offset_of(p, page, kv_head, next_token);
      SD_UNROLL for (int s = 0; s < kSteps; ++s) {
        const int chunk = s * 32 + lane, token = chunk / (kDim / 8);
        copy_async(ring + stage * kTileBytes + token * kPitch + chunk % (kDim / 8) * 16,
                   from + chunk_offset(chunk),
                   (!kHides || next_token + token >= seen) && next_token + token < position);
      }
      if (values_next) next_token += stride, ++requested;
      values_next = !values_next;
    }
    commit_copies();
  };
  SD_NO_UNROLL for (int stage = 0; stage < kStages; ++stage) request(stage);
  const bool caches = first_in_group == 0 && new_tile / kWarps % splits == split;
  const i64 cached = caches ? offset_of(p, page_of(p, slot, position), kv_head, position) : -1;
  NewToken token(p, row, position);

  wait_for_producer();
  constexpr int kRounds = ceil_div(kHeads * kDim / 4, kThreads);
  const auto for_each_output = [&](auto visit) {
    SD_UNROLL for (int r = 0; r < kRounds; ++r)
      if (const int i = (r * kThreads + threadIdx.x) * 4; i < heads * kDim) visit(r, i / kDim, i % kDim);
  };
  HeadOutput outputs[kRounds];
  if (kSplits == 1)
    for_each_output(
        [&](int r, int head, int column) { outputs[r] = HeadOutput(p, row, first_head + head, column); });
  token.prepare(p, row, kv_head, first_in_group, vectors, cached);
  __syncthreads();

  u32 query[kSteps][2];
  const u32* own = reinterpret_cast<const u32*>(vectors + lesser(lane / 4, kHeads - 1) * kPitch) + lane % 4;
  SD_UNROLL for (int s = 0; s < kSteps; ++s) query[s][0] = own[s * 8], query[s][1] = own[s * 8 + 4];
  Softmax softmax;
  int stage = 0;
  const auto consume = [&](bool fresh, int vector, auto use) {
    wait_for_copies<kStages - 1>();
    __syncwarp();
    use(fresh ? vectors + vector * kPitch : ring + stage * kTileBytes, fresh ? 0 : kTile - 1);
    __syncwarp();
    request(stage);
    stage = stage + 1 == kStages ? 0 : stage + 1;
  };
  SD_NO_UNROLL for (int tile = first_tile; tile <= new_tile; tile += splits * kWarps) {
    const bool fresh = tile == new_tile;
    const int start = origin + tile * kTile;
    const int first = fresh ? 0 : seen - start, end = fresh ? 1 : position - start;
    consume(fresh, kKeyRow, [&](const char* keys, int last) {
      softmax.score(
          p, keys, last, [&](int s) { return query[s]; },
          [&](int at, int) { return (!kHides || at >= first) && at < end; });
    });
    consume(fresh, kValueRow, [&](const char* values, int last) { softmax.gather(values, last); });
  }
  softmax.write(reinterpret_cast<float*>(ring), kHeads);
  __syncthreads();

  for_each_output([&](int r, int head, int column) {
    const float* const first = reinterpret_cast<const float*>(shared_memory()) + head * kPartialPitch;
    const Joined<kWarps> joined(first, kRingBytes / sizeof(float), column);
    if (kSplits == 1) outputs[r].write(joined.sum);
    else joined.write_partial(partial_of(p, row, first_head + head, split), column);
  });
}
