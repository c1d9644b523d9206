// The first half of LoRA: shrunk = scale norm(x) A^T, for all of a projection's parts side by side, each
// padded with zeros to kRank.
//
// A is too large for one SM to fetch in time, and has too few rows to share out. So a cluster of kSplits
// blocks owns 16 rows of one A for 8 kTiles tokens, and its warps take the chunks of K in turn. Each sends
// its sums to the block that finishes their token, which adds them in a fixed order.
//
// Before the PDL wait: A goes into registers, times the norm's weight. After it, B is prefetched for the
// next kernel.
//
// Assumes k % 8 == 0, and 16-byte alignment for A, B, the rows of x and the norm's weight.
#include <common/common.cuh>

constexpr int kMaxParts = 4;

struct Params {
  const Factor *a[kMaxParts], *b[kMaxParts];
  const Element *x, *norm;
  Element* shrunk;  // [tokens, kParts, kRank]
  i64 x_stride;
  int rank[kMaxParts], b_bytes[kMaxParts];
  float scale[kMaxParts];
  int tokens;
  float eps;
  int chained;
};

constexpr int kWarps = kThreads / 32, kWorkers = kSplits * kWarps;
constexpr int kChunks = ceil_div(kK, 32 * kWorkers), kHeld = ceil_div(kChunks, ceil_div(kChunks, 9));
constexpr int kOwned = 8 * kTiles / kSplits;  // tokens that a block finishes

struct Shared {
  float sums[kOwned][kWorkers][16 + kNorm];  // then the token's squares
  Barrier landed;
};
static_assert(sizeof(Shared) <= kSharedBytes);

// Of a chunk's 32 columns a lane takes 8 neighbours, of A and of x alike. Their order in the MMA is free.
SD_INLINE int column_of(int chunk, int worker) {
  return (chunk * kWorkers + worker) * 32 + threadIdx.x % 4 * 8;
}

// kHeld chunks of 16 rows, each as the operands of two MMAs.
struct Rows {
  u32 held[kHeld][2][4];

  SD_INLINE void read(const Params& p, int part, int first_row, int first_chunk, int worker) {
    SD_UNROLL for (int i = 0; i < kHeld; ++i) {
      const int column = column_of(first_chunk + i, worker);
      Vector<Element, 8> norm = {};
      if (kNorm && column < kK) norm = load<8>(p.norm + column);
      SD_UNROLL for (int j = 0; j < 4; ++j) {
        const int row = first_row + j % 2 * 8 + threadIdx.x % 32 / 4, step = j / 2;
        Vector<Factor, 4> a = {};
        if (row < p.rank[part] && column < kK) a = load<4>(p.a[part] + row * kK + column + 4 * step);
        const auto at = [&](int e) {
          return float(a.at[e]) * (kNorm ? float(norm.at[4 * step + e]) + kNormOffset : 1.f);
        };
        held[i][step][j % 2] = pack_pair(at(0), at(1)), held[i][step][2 + j % 2] = pack_pair(at(2), at(3));
      }
    }
  }

  SD_INLINE void multiply(const Element* token, int first_chunk, int worker, float (&sums)[4],
                          float& squares) const {
    Vector<u32, 4> x[kHeld] = {};
    SD_UNROLL for (int i = 0; i < kHeld; ++i)
      if (const int column = column_of(first_chunk + i, worker); column < kK)
        x[i] = load<4>(reinterpret_cast<const u32*>(token + column));
    SD_UNROLL for (int i = 0; i < kHeld; ++i) {
      SD_UNROLL for (int step = 0; step < 2; ++step)
          mma(sums, held[i][step], x[i].at[2 * step], x[i].at[2 * step + 1]);
      SD_UNROLL for (int j = 0; j < 8 * kNorm; ++j)
          squares += of_pair(x[i].at[j / 2], j % 2) * of_pair(x[i].at[j / 2], j % 2);
    }
  }
};

SD_INLINE void prefetch_b(const Params& p, int part) {
  constexpr int kBlocks = kSplits * kRank / 16, kPiece = 4096;
  const char* const b = reinterpret_cast<const char*>(p.b[part]);
  const int bytes = p.b_bytes[part] / 16 * 16, first = threadIdx.x * kBlocks + blockIdx.x % kBlocks;
  for (int at = first * kPiece; at < bytes; at += kThreads * kBlocks * kPiece)
    prefetch_to_l2(b + at, lesser(kPiece, bytes - at));
}

extern "C" __global__ void __launch_bounds__(kThreads, 4) sd_shrink(const __grid_constant__ Params p) {
  if (p.chained) release_dependents();
  Shared& shared = *reinterpret_cast<Shared*>(shared_memory());
  if constexpr (kSplits > 1) {
    if (threadIdx.x == 0)
      shared.landed.start(1), shared.landed.arrive_expecting(sizeof shared.sums), publish_barriers();
    cluster_arrive();
  }
  const int block = blockIdx.x % kSplits, worker = block * kWarps + threadIdx.x / 32, lane = threadIdx.x % 32;
  const int first_output = blockIdx.x / kSplits * 16, part = first_output / kRank;
  const int first_token = blockIdx.y * 8 * kTiles;
  Rows rows;
  rows.read(p, part, first_output % kRank, 0, worker);
  if (kSplits > 1) cluster_wait();  // every block has started its barrier

  wait_for_producer();
  if (!p.chained) release_dependents();
  if (blockIdx.y == 0) prefetch_b(p, part);
  float sums[kTiles][4] = {}, squares[kTiles] = {};
  SD_NO_UNROLL for (int chunk = 0; chunk < kChunks; chunk += kHeld) {
    if (chunk) rows.read(p, part, first_output % kRank, chunk, worker);
    SD_UNROLL for (int t = 0; t < kTiles; ++t) {
      const int token = lesser(first_token + 8 * t + lane / 4, p.tokens - 1);
      rows.multiply(p.x + token * p.x_stride, chunk, worker, sums[t], squares[t]);
    }
  }

  const auto hand_over = [&](int token, int row, float value) {
    float* const to = &shared.sums[token / kSplits][worker][row];
    if constexpr (kSplits > 1) send(token % kSplits, to, value, shared.landed);
    else *to = value;
  };
  SD_UNROLL for (int t = 0; t < kTiles; ++t) {
    SD_UNROLL for (int i = 0; i < 4; ++i)
        hand_over(8 * t + lane % 4 * 2 + i % 2, lane / 4 + i / 2 * 8, sums[t][i]);
    if constexpr (kNorm)
      if (const float total = lane_sum<1, 4>(squares[t]); lane % 4 == 0)
        hand_over(8 * t + lane / 4, 16, total);
  }
  if constexpr (kSplits > 1) shared.landed.wait(0);
  else __syncthreads();

  for (int i = threadIdx.x; i < 16 * kOwned; i += kThreads) {
    float sum = 0, total = 0;
    SD_UNROLL for (const auto& own : shared.sums[i / 16]) sum += own[i % 16], total += own[15 + kNorm];
    sum *= p.scale[part] * (kNorm ? rsqrtf(total * (1.f / kK) + p.eps) : 1.f);
    if (const int token = first_token + i / 16 * kSplits + block; token < p.tokens)
      p.shrunk[i64(token) * kParts * kRank + first_output + i % 16] = Element(sum);
  }
}
