// Packs a projection's weights, as packing.cuh lays them out. A block owns a tile, and reads it twice.
//
// It is launched without PDL. The bytes that it writes do not depend on timing.
constexpr bool kNorm = false, kNormOffset = false, kBias = false, kResidual = false, kChooses = false;
constexpr int kTokens = 1, kWidth = 1;

#include <formats/packing.cuh>

struct Params {
  const bf16* weight[kMaxParts];  // these four as in Operands
  int first_column[kMaxParts], n, k;
  char* tiles;
  int* overflowed;  // set if a tile has more outliers than it can list
};

constexpr int kWarps = kThreads / 32, kLevels = 128, kWindow = 8;  // of an exponent's upper seven bits

struct Scratch {
  int counts[kWarps][kLevels], bases[64], found;
  u32 outliers[kCapacity];
};
static_assert(sizeof(Scratch) == kSharedBytes);

// For a whole warp: the base whose window holds the most of a row.
SD_INLINE int best_base(const bf16* row, int k, int (&counts)[kLevels], int lane) {
  for (int level = lane; level < kLevels; level += 32) counts[level] = 0;
  __syncwarp();
  for (int column = lane * 8; column < k; column += 32 * 8) {
    const auto weights = load<8>(row + column);
    SD_UNROLL for (const bf16 weight : weights.at) atomicAdd(&counts[weight.bits >> 8 & 0x7f], 1);
  }
  __syncwarp();
  u32 best = 0;
  for (int base = lane; base <= kLevels - kWindow; base += 32) {
    u32 held = 0;
    SD_UNROLL for (int i = 0; i < kWindow; ++i) held += counts[base + i];
    if (const u32 rank = held * kLevels + base; rank > best) best = rank;
  }
  __syncwarp();
  return warp_max(best) % kLevels;
}

extern "C" __global__ void __launch_bounds__(kThreads) sd_pack(const __grid_constant__ Params p) {
  Scratch& scratch = *reinterpret_cast<Scratch*>(shared_memory());
  const int tile = blockIdx.x, warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  char* const start = p.tiles + i64(tile) * kTileBytes;

  if (threadIdx.x == 0) scratch.found = 0;
  for (int row = warp; row < kRows; row += kWarps)
    if (const int base = best_base(row_of_tile(p, tile, row), p.k, scratch.counts[warp], lane); lane == 0)
      scratch.bases[row] = base;
  __syncthreads();
  for (int at = threadIdx.x; at < kBasesBytes; at += kThreads) {
    const int row = at % 8 * 8 + at / 8;
    start[at] = at < 64 && row < kRows ? scratch.bases[row] : 0;
  }

  for (int i = threadIdx.x; i < kPanels * kRows * 4; i += kThreads) {
    const int panel = i / (kRows * 4), row = i / 4 % kRows, t = i % 4;
    const bf16* const weights = row_of_tile(p, tile, row);
    u32 lows[4] = {}, codes[4] = {};
    SD_UNROLL for (int word = 0; word < 4; ++word) {
      SD_UNROLL for (int byte = 0; byte < 4; ++byte) {
        const int column = panel * kPanelK + 16 * word + byte / 2 * 8 + 2 * t + byte % 2;
        if (column >= p.k) continue;
        const u32 bits = weights[column].bits, level = bits >> 8 & 0x7f, base = scratch.bases[row];
        const bool inside = level - base < kWindow;
        lows[word] |= (bits & 0xff) << 8 * byte;
        codes[word] |= (bits >> 8 & 0x80 | (inside ? level - base : 0)) << 8 * byte;
        if (inside) continue;
        if (const int index = atomicAdd(&scratch.found, 1); index < kCapacity)
          scratch.outliers[index] = Outlier::at(panel, row, t, word, byte, level ^ base).bits;
      }
    }
    char* const to = start + kPanelsAt + panel * kPackedBytes;
    store(reinterpret_cast<u32*>(to) + i % (kRows * 4) * 4,
          Vector<u32, 4>{lows[0], lows[1], lows[2], lows[3]});
    store(reinterpret_cast<u32*>(to + kLowBytes) + i % (kRows * 4) * 2,
          Vector<u32, 2>{join_codes(codes[0], codes[1]), join_codes(codes[2], codes[3])});
  }
  __syncthreads();

  const bool fits = scratch.found < kCapacity;
  const int listed = fits ? scratch.found : 0;
  if (!fits && threadIdx.x == 0) *p.overflowed = 1;
  for (int i = threadIdx.x; i < kCapacity; i += kThreads) {
    const u32 own = i < listed ? scratch.outliers[i] : kNoOutlier;
    int place = i < listed ? 0 : i;
    for (int other = 0; i < listed && other < listed; ++other) place += scratch.outliers[other] < own;
    reinterpret_cast<u32*>(start + kBasesBytes)[place] = own;
  }
}
