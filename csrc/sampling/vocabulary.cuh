// A cluster's passes over one row of logits, and its reductions. The blocks' warps take interleaved runs of
// the row, since the likely tokens tend to lie together.
#pragma once

#include <common/common.cuh>

// One slot's parameters.
struct Sampling {
  u64 seed;
  float temperature, top_p, min_p;  // temperature 0 is greedy
  float repetition_penalty, presence_penalty, frequency_penalty;
  int top_k;   // 0 keeps all
  int marked;  // whether the slot's marks are in use
  int origin;  // the position whose logits choose the first new token
  int min_new_tokens;
  int logprobs;  // how many of the likeliest to report; -1 for none, not even the choice's
  int masked;    // whether the slot's token mask is in use
};

constexpr float kLog2e = 1.4426950408889634f;
constexpr int kStep = kCluster * kThreads * kWidth;  // between two runs of a thread's part

struct Entry {
  float logit;
  int token;
};

struct Shared {
  u64 partial[32], results[2];
  int listed, promising;
  Entry list[kThreads];
  int starts[kThreads];  // of the threads' parts that may hold some of the top k
};
static_assert(sizeof(Shared) <= kSharedBytes && (kWidth == 1 || kWidth == 8) && kCluster <= 8);

SD_INLINE Shared& shared() { return *reinterpret_cast<Shared*>(shared_memory()); }
SD_INLINE int block_rank() { return blockIdx.x % kCluster; }
SD_INLINE bool is_leader() { return block_rank() == 0 && threadIdx.x == 0; }
SD_INLINE int own_start() {
  return ((threadIdx.x / 32 * kCluster + block_rank()) * 32 + threadIdx.x % 32) * kWidth;
}

SD_INLINE void sync_cluster() {
  if (kCluster > 1) __syncwarp(), publish_shared(), cluster_arrive(), cluster_wait();
  else __syncthreads();
}

SD_INLINE const Shared& shared_of(int rank) { return kCluster > 1 ? *in_block(rank, &shared()) : shared(); }

// Integers in the order of the logits.
SD_INLINE u32 rank(float logit) {
  const u32 bits = __float_as_uint(logit + 0.f);
  return bits >> 31 ? ~bits : bits | 1u << 31;
}
SD_INLINE float logit_of(u32 rank) { return __uint_as_float(rank >> 31 ? rank ^ 1u << 31 : ~rank); }
SD_INLINE u64 rank(float logit, int token) { return u64(rank(logit)) << 32 | u32(token); }

// The highest rank, to its first kBits, that at least k things reach.
template <int kBits, typename Reaching>
SD_INLINE u32 kth_rank(int k, Reaching reaching) {
  u32 found = 0;
  SD_NO_UNROLL for (int bit = 31; bit >= 32 - kBits; --bit)
    if (reaching(found | 1u << bit) >= k) found |= 1u << bit;
  return found;
}

// A token's mark holds two flags, the index of its bias, and how often it has been generated.
SD_INLINE u32 counted(u32 mark) { return mark + kCounted > mark ? mark + kCounted : mark; }

// A row's logits, with the biases and penalties of its marks and the bans of its mask, if it has any.
struct Row {
  const Logit* logits;
  int vocabulary;
  const u32* marks = nullptr;
  const float* biases;
  Sampling s;
  bool bans_stops;
  const int* draft;
  int drafted;
  const u32* masks;     // a bit for each token that is allowed
  int mask_start = -1;  // of the row's own; a pointer would not fit the registers

  SD_INLINE float adjusted(float logit, u32 mark) const {
    const float bias = biases[mark / kBiased % kBiases];
    if (bias == negative_infinity() || (bans_stops && mark & kStops)) return negative_infinity();
    const u32 count = mark / kCounted;
    logit += bias;
    if (count || mark & kInPrompt)
      logit = logit < 0 ? logit * s.repetition_penalty : __fdividef(logit, s.repetition_penalty);
    return count ? logit - (s.presence_penalty + s.frequency_penalty * count) : logit;
  }

  // Only the first pass loads in batches: the code comes from memory anew in every step, so it must be short.
  template <int kBatch = 1, typename Visit>
  SD_INLINE void walk(int start, int end, Visit visit) const {
    constexpr int kHalf = kWidth == 1 ? 1 : 4;  // an access has at most 16 bytes
    constexpr int kRun = sizeof(Logit) == 2 ? kWidth : kHalf;
    SD_NO_UNROLL for (int first = start; first < end; first += kBatch * kStep) {
      Vector<Logit, kRun> runs[kBatch][kWidth / kRun];
      SD_UNROLL for (int b = 0; b < kBatch; ++b)
        SD_UNROLL for (int j = 0; j < kWidth; j += kRun)
          runs[b][j / kRun] = load<kRun>(logits + lesser(first + b * kStep, vocabulary - kWidth) + j);
      SD_UNROLL for (int b = 0; b < kBatch; ++b) {
        const int at = first + b * kStep;
        if (at >= end) break;
        float values[kWidth];
        SD_UNROLL for (int j = 0; j < kWidth; ++j)
          values[j] = fminf(float(runs[b][j / kRun].at[j % kRun]), -negative_infinity());
        if (marks) adjust<kHalf>(values, at);
        if (mask_start >= 0) {
          const u32 allowed = masks[mask_start + at / 32] >> at % 32;
          SD_UNROLL for (int j = 0; j < kWidth; ++j)
            values[j] = allowed >> j & 1 ? values[j] : negative_infinity();
        }
        SD_UNROLL for (int j = 0; j < kWidth; ++j) visit(values[j], at + j);
      }
    }
  }

  // Marks are rare, so one loop that is not unrolled takes those of a run.
  template <int kHalf>
  SD_INLINE void adjust(float (&values)[kWidth], int at) const {
    u32 due = 0;
    SD_UNROLL for (int j = 0; j < kWidth; j += kHalf) {
      const auto run = load<kHalf>(marks + at + j);
      SD_UNROLL for (int i = 0; i < kHalf; ++i) due |= u32(run.at[i] != 0) << (j + i);
    }
    SD_NO_UNROLL for (int i = 0; kDraft > 1 && i < drafted; ++i)
      due |= u32(draft[i] - at) < kWidth ? 1u << (draft[i] - at) : 0;
    SD_NO_UNROLL for (; due; due &= due - 1) {
      const int j = __popc(~due & (due - 1));
      u32 mark = marks[at + j];
      SD_NO_UNROLL for (int i = 0; kDraft > 1 && i < drafted; ++i) mark =
          draft[i] == at + j ? counted(mark) : mark;
      const float value = adjusted(fminf(float(logits[at + j]), -negative_infinity()), mark);
      SD_UNROLL for (int i = 0; i < kWidth; ++i) values[i] = i == j ? value : values[i];
    }
  }

  template <int kBatch = 1, typename Visit>
  SD_INLINE void each(Visit visit) const {
    walk<kBatch>(own_start(), vocabulary, visit);
  }
};

// The tokens in the running: the whole row, shared by the cluster; or a list, an entry for each thread of the
// first block.
struct Pool {
  Row row;
  int& turn;  // counts the cluster's reductions, whose results take two places in turn
  bool listed = false;
  Entry entry;

  template <typename Visit>
  SD_INLINE void each(Visit visit) const {
    if (!listed) row.each(visit);
    else if (entry.token >= 0) visit(entry.logit, entry.token);
  }

  template <typename Join>
  SD_INLINE u64 reduce(u64 value, Join join) const {
    SD_UNROLL for (int bit = 1; bit < 32; bit *= 2) value = join(value, __shfl_xor_sync(~0u, value, bit));
    __syncthreads();
    if (threadIdx.x % 32 == 0) shared().partial[threadIdx.x / 32] = value;
    __syncthreads();
    value = threadIdx.x % 32 < kThreads / 32 ? shared().partial[threadIdx.x % 32] : 0;
    SD_UNROLL for (int bit = 1; bit < 32; bit *= 2) value = join(value, __shfl_xor_sync(~0u, value, bit));
    return listed ? value : across_blocks(value, join);
  }

  // `value` is the same throughout a block.
  template <typename Join>
  SD_INLINE u64 across_blocks(u64 value, Join join) const {
    if (kCluster == 1) return value;
    if (threadIdx.x == 0) shared().results[turn % 2] = value;
    sync_cluster();
    value = shared_of(threadIdx.x % kCluster).results[turn++ % 2];
    SD_UNROLL for (int bit = 1; bit < kCluster; bit *= 2) value =
        join(value, __shfl_xor_sync(~0u, value, bit));
    return value;
  }

  SD_INLINE u64 max(u64 value) const { return reduce(value, [](u64 a, u64 b) { return a > b ? a : b; }); }
  SD_INLINE u64 sum(u64 value) const { return reduce(value, [](u64 a, u64 b) { return a + b; }); }
  SD_INLINE float mass(float weight) const { return float(sum(u64(weight * 0x1p36f))); }

  // Lists a superset of the top k, if there is room. Each block has its share of k at or above the bound,
  // and all its threads share the few parts that must be read again.
  SD_INLINE void shorten(int k, float own_peak) {
    const u32 own = rank(own_peak);
    const auto reaching = [&](u32 trial) { return __syncthreads_count(own >= trial); };
    const u32 bound = across_blocks(kth_rank<16>(ceil_div(k, kCluster), reaching),
                                    [](u64 a, u64 b) { return a < b ? a : b; });
    constexpr float kLeast = -3.4e38f;  // a banned token is never listed
    const float least = bound > rank(kLeast) ? logit_of(bound) : kLeast;
    if (own_peak >= least) shared().starts[atomicAdd(&shared().promising, 1)] = own_start();
    __syncthreads();
    const int runs = ceil_div(row.vocabulary, kStep);
    SD_NO_UNROLL for (int run = threadIdx.x; run < shared().promising * runs; run += kThreads) {
      const int start = shared().starts[run / runs] + run % runs * kStep;
      row.walk(start, lesser(start + 1, row.vocabulary), [&](float logit, int token) {
        if (logit < least) return;
        if (const int at = atomicAdd(&shared().listed, 1); at < kThreads) shared().list[at] = {logit, token};
      });
    }
    sync_cluster();
    const int count = shared_of(threadIdx.x % kCluster).listed;
    int total = 0, from = -1, place = 0;
    SD_UNROLL for (int block = 0; block < kCluster; ++block) {
      const int first = total;
      total += __shfl_sync(~0u, count, block);
      if (int(threadIdx.x) >= first && int(threadIdx.x) < total) from = block, place = threadIdx.x - first;
    }
    listed = total <= kThreads;
    const bool takes = listed && from >= 0 && block_rank() == 0;
    entry = takes ? shared_of(from).list[place] : Entry{negative_infinity(), -1};
    if (kCluster > 1) __syncthreads_count(entry.token >= 0), sync_cluster();  // the reads have landed
  }

  SD_INLINE float kth_logit(int k) const {
    const u32 found = kth_rank<32>(k, [&](u32 trial) {
      if (listed) return __syncthreads_count(rank(entry.logit) >= trial);
      int count = 0;
      row.each([&](float logit, int) { count += rank(logit) >= trial; });
      return int(sum(count));
    });
    return logit_of(found);
  }
};
