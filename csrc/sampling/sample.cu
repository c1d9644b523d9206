// The last node of a step that samples. One block owns a row: it applies the repetition penalty, temperature,
// top-k, top-p and min-p in transformers' order, draws a token, and feeds it back as greedy_advance.cu does.
// A stop token turns its row into padding.
//
// Nothing is sorted. The k-th largest of the threads' maxima bounds the top k from below, which leaves a
// short list, an entry a thread. Top-p is met by rejection: a draw beyond it is repeated among the tokens
// above that draw. Sums across threads are integers and the noise is a hash of seed, position and token, so a
// replay is bit-identical.
// A NaN counts as infinity. A row that samples and has no finite maximum reports kNoToken, and turns into
// padding.
//
// Before the PDL wait: the settings, slots and positions. Assumes rows that start and end on multiples of
// kWidth logits.
#include <common/common.cuh>

using u8 = unsigned char;

struct Settings {
  float temperature, top_k, top_p, min_p, penalty;  // temperature 0 is greedy; top_k 0 keeps all
  float marked;                                     // whether any token is seen or banned
};

struct Params {
  const bf16* logits;
  const Settings* settings;
  const u64* seeds;
  u8* marks;  // [rows, vocabulary]
  int *tokens, *slots, *positions;
  int* output_ring;  // [ring_depth, rows], in pinned host memory
  i64 stride;
  int vocabulary, ring_depth;
};

struct Entry {
  float logit;
  int token;
};

struct Shared {
  u64 partial[32], drawn;
  int listed, promising;
  Entry list[kThreads];
  int starts[kThreads];  // of the threads' parts that may hold some of the top k
};
static_assert(sizeof(Shared) <= kSharedBytes && (kWidth == 1 || kWidth == 8));

constexpr int kStep = kThreads * kWidth;  // between two runs of a thread's part

SD_INLINE Shared& shared() { return *reinterpret_cast<Shared*>(shared_memory()); }

// Integers in the order of the logits.
SD_INLINE u32 rank(float logit) {
  const u32 bits = __float_as_uint(logit + 0.f);
  return bits >> 31 ? ~bits : bits | 1u << 31;
}
SD_INLINE float logit_of(u32 rank) { return __uint_as_float(rank >> 31 ? rank ^ 1u << 31 : ~rank); }
SD_INLINE u64 rank(float logit, int token) { return u64(rank(logit)) << 32 | u32(token); }

template <typename Join>
SD_INLINE u64 across_block(u64 value, Join join) {
  SD_UNROLL for (int bit = 1; bit < 32; bit *= 2) value = join(value, __shfl_xor_sync(~0u, value, bit));
  __syncthreads();
  if (threadIdx.x % 32 == 0) shared().partial[threadIdx.x / 32] = value;
  __syncthreads();
  value = threadIdx.x % 32 < kThreads / 32 ? shared().partial[threadIdx.x % 32] : 0;
  SD_UNROLL for (int bit = 1; bit < 32; bit *= 2) value = join(value, __shfl_xor_sync(~0u, value, bit));
  return value;
}
SD_INLINE u64 block_max(u64 value) { return across_block(value, [](u64 a, u64 b) { return a > b ? a : b; }); }
SD_INLINE u64 block_sum(u64 value) { return across_block(value, [](u64 a, u64 b) { return a + b; }); }
SD_INLINE float block_mass(float weight) { return float(block_sum(u64(weight * 0x1p36f))); }

// The highest rank, to its first kBits, that at least k things reach.
template <int kBits, typename Reaching>
SD_INLINE u32 kth_rank(int k, Reaching reaching) {
  u32 found = 0;
  SD_NO_UNROLL for (int bit = 31; bit >= 32 - kBits; --bit)
    if (reaching(found | 1u << bit) >= k) found |= 1u << bit;
  return found;
}

SD_INLINE u64 scramble(u64 x) {  // SplitMix64
  x += 0x9e3779b97f4a7c15;
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9, x = (x ^ x >> 27) * 0x94d049bb133111eb;
  return x ^ x >> 31;
}

SD_INLINE float uniform(u32 bits) { return (float(bits) + 0.5f) * 0x1.fffffep-33f; }  // above 0 and below 1

// One thread's share of the tokens in the running: its part of the row, or its entry of the list.
struct Pool {
  const bf16* logits;
  const u8* marks;  // null if none changes a logit
  int vocabulary;
  float penalty;
  bool listed = false;
  Entry entry;

  // Only the first walk loads in batches: the code comes from memory anew in every step, so it must be short.
  template <int kBatch = 1, typename Visit>
  SD_INLINE void walk(int start, int end, Visit visit) const {
    SD_NO_UNROLL for (int first = start; first < end; first += kBatch * kStep) {
      Vector<bf16, kWidth> runs[kBatch];
      u64 flags[kBatch] = {};
      SD_UNROLL for (int b = 0; b < kBatch; ++b) {
        const int at = lesser(first + b * kStep, vocabulary - kWidth);
        runs[b] = load<kWidth>(logits + at);
        if (marks) flags[b] = kWidth == 1 ? marks[at] : *reinterpret_cast<const u64*>(marks + at);
      }
      SD_UNROLL for (int b = 0; b < kBatch; ++b) {
        if (first + b * kStep >= end) break;
        float values[kWidth];
        SD_UNROLL for (int j = 0; j < kWidth; ++j) values[j] =
            fminf(float(runs[b].at[j]), -negative_infinity());
        if (flags[b]) {
          SD_UNROLL for (int j = 0; j < kWidth; ++j) {
            if (flags[b] >> 8 * j & kSeen)
              values[j] = values[j] < 0 ? values[j] * penalty : __fdividef(values[j], penalty);
            if (flags[b] >> 8 * j & kBanned) values[j] = negative_infinity();
          }
        }
        SD_UNROLL for (int j = 0; j < kWidth; ++j) visit(values[j], first + b * kStep + j);
      }
    }
  }

  template <int kBatch = 1, typename Visit>
  SD_INLINE void in_row(Visit visit) const {
    walk<kBatch>(threadIdx.x * kWidth, vocabulary, visit);
  }

  template <typename Visit>
  SD_INLINE void each(Visit visit) const {
    if (!listed) in_row(visit);
    else if (entry.token >= 0) visit(entry.logit, entry.token);
  }

  // Lists a superset of the top k, if there is room for it. The whole block shares the few parts that must be
  // read again.
  SD_INLINE void shorten(int k, float own_peak) {
    const u32 own = rank(own_peak),
              bound = kth_rank<16>(k, [&](u32 trial) { return __syncthreads_count(own >= trial); });
    const float least = fmaxf(logit_of(bound), negative_infinity());
    if (own >= bound) shared().starts[atomicAdd(&shared().promising, 1)] = threadIdx.x * kWidth;
    __syncthreads();
    const int runs = (vocabulary + kStep - 1) / kStep;
    SD_NO_UNROLL for (int run = threadIdx.x; run < shared().promising * runs; run += kThreads) {
      const int start = shared().starts[run / runs] + run % runs * kStep;
      walk(start, lesser(start + 1, vocabulary), [&](float logit, int token) {
        if (logit < least) return;
        if (const int at = atomicAdd(&shared().listed, 1); at < kThreads) shared().list[at] = {logit, token};
      });
    }
    __syncthreads();
    listed = shared().listed <= kThreads;
    entry = threadIdx.x < shared().listed ? shared().list[threadIdx.x] : Entry{negative_infinity(), -1};
  }

  SD_INLINE float kth_logit(int k) const {
    const u32 found = kth_rank<32>(k, [&](u32 trial) {
      if (listed) return __syncthreads_count(rank(entry.logit) >= trial);
      int count = 0;
      in_row([&](float logit, int) { count += rank(logit) >= trial; });
      return int(block_sum(count));
    });
    return logit_of(found);
  }
};

SD_INLINE int first_with(const Pool& pool, float peak) {
  u32 best = 0;
  pool.each([&](float logit, int token) { best = logit == peak && ~u32(token) > best ? ~u32(token) : best; });
  return int(~u32(block_max(best)));
}

SD_INLINE int draw(const Pool& pool, const Settings& s, float peak, float least, u64 seed) {
  const float scale = __fdividef(1.4426950408889634f, s.temperature);
  const auto weight = [&](float logit) {
    return logit == peak ? 1.f : logit >= least ? exp2f((logit - peak) * scale) : 0.f;
  };
  const auto mass_above = [&](u64 pivot) {
    float sum = 0;
    pool.each([&](float logit, int token) { sum += rank(logit, token) > pivot ? weight(logit) : 0.f; });
    return block_mass(sum);
  };
  const float allowed = s.top_p < 1 ? s.top_p * mass_above(0) : 0.f;
  SD_NO_UNROLL for (u64 pivot = 0;; seed = scramble(seed)) {
    const auto chance = [&](float logit, int token) {
      const float w = weight(logit);
      return w >= s.min_p && rank(logit, token) > pivot ? w : 0.f;
    };
    // The threads race, each at the rate of its share, and the winner walks through its own tokens.
    float share = 0;
    pool.each([&](float logit, int token) { share += chance(logit, token); });
    const u32 name = pool.listed ? pool.entry.token : threadIdx.x;
    const u64 noise = scramble(seed ^ scramble(name));
    const u64 pace = share > 0 ? u64(rank(__fdividef(share, -log1pf(-uniform(noise))))) << 32 | name : 0;
    if (block_max(pace) == pace) {
      float left = share * uniform(noise >> 32);
      u64 drawn = 0;
      pool.each([&](float logit, int token) {
        if (const float w = chance(logit, token); w > 0 && left >= 0) drawn = rank(logit, token), left -= w;
      });
      shared().drawn = drawn;
    }
    __syncthreads();
    pivot = shared().drawn;
    if (s.top_p >= 1) return int(pivot);
    if (const float above = mass_above(pivot); above == 0 || above < allowed) return int(pivot);
  }
}

extern "C" __global__ void __launch_bounds__(kThreads) sd_sample(const __grid_constant__ Params p) {
  const int row = blockIdx.x, position = p.positions[row], slot = p.slots[row];
  const Settings s = *p.settings;
  u8* const marks = p.marks + i64(row) * p.vocabulary;
  if (threadIdx.x == 0) shared().listed = shared().promising = 0;
  wait_for_producer();
  if (slot < 0) return;

  Pool pool{p.logits + row * p.stride, s.marked ? marks : nullptr, p.vocabulary, s.penalty};
  float own_peak = negative_infinity();
  pool.in_row<3>([&](float logit, int) { own_peak = fmaxf(own_peak, logit); });
  const float peak = logit_of(block_max(rank(own_peak)));
  const bool greedy = s.temperature == 0;
  if (!greedy && fabsf(peak) == -negative_infinity()) {
    if (threadIdx.x == 0)
      p.slots[row] = -1, p.output_ring[position % p.ring_depth * gridDim.x + row] = kNoToken;
    return;
  }
  const int k = greedy ? 1 : s.top_k < p.vocabulary ? int(s.top_k) : 0;
  if (k > 0 && k <= kThreads / 2) pool.shorten(k, own_peak);
  const u64 seed = scramble(p.seeds[row] ^ scramble(position));
  const int token = greedy ? first_with(pool, peak)
                           : draw(pool, s, peak, k ? pool.kth_logit(k) : negative_infinity(), seed);
  if (threadIdx.x > 0) return;
  if (marks[token] & kStops) p.slots[row] = -1;
  marks[token] |= kSeen;
  p.tokens[row] = token;
  p.positions[row] = position + 1;
  p.output_ring[position % p.ring_depth * gridDim.x + row] = token;
}
