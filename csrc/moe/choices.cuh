// From the router's logits to the work of a layer of experts. Each block finds it for itself: a kernel of its
// own would add a stage to the chain.
//
// A *pair* is a token and one of its experts. Pairs are sorted by expert, then by token, with the shared
// expert first. A *group* is up to kTokens neighbouring pairs of one expert, which one read of that expert's
// weights serves. With several *teams* of warps, an expert's number says which of them takes its groups, so
// that the order of a token's sum depends on no other token. A lone token's experts are dealt in turn.
#pragma once

#include <common/common.cuh>

constexpr bool kHasShared = kSharedInner > 0;
constexpr int kLogits = kExperts + kHasShared, kPicks = kTop + kHasShared, kPairs = kBatch * kPicks;
constexpr int kSharedGroups = kHasShared * ceil_div(kBatch, kTokens);
static_assert(kExperts <= 1024 && kTop <= kExperts && kPicks <= 32 && kBatch <= 256);

struct Choices {
  static constexpr u32 kNone = ~0u, kIndexMask = 1023;
  static constexpr int kQuads = ceil_div(kPairs, 4);

  Vector<u32, 4> keys[kQuads];  // by token and pick: (expert + 1) * 256 + token
  float picked_weight[kPairs];
  float weight[kPairs];  // from here on by pair
  u16 token[kPairs];
  short leads[kPairs];  // the expert + 1 of a group's first pair; else -1
  short expert[kPairs];  // from here on by group
  u16 first[kPairs + 1];
  int groups, groups_of[kTeams];
  u16 listed[kTeams][kTeams > 1 ? kPairs : 1];

  // The team's i-th group. Those of the shared expert are the first team's, and are known from the start.
  SD_INLINE int group_of(int team, int i) const {
    return kTeams == 1 || (team == 0 && i < kSharedGroups) ? i : listed[team][i];
  }

  SD_INLINE int count(int group) const { return first[group + 1] - first[group]; }

  // For the whole block. A token whose slot is negative is padding, and takes the shared expert alone.
  SD_INLINE void make(const float* logits, const int* slots) {
    if (int(threadIdx.x) < 4 * kQuads - kPairs) key(kPairs + threadIdx.x) = kNone;
    SD_NO_UNROLL for (int t = threadIdx.x / 32; t < kBatch; t += kThreads / 32)
        pick(t, logits + t * kLogits, slots[t] >= 0);
    __syncthreads();
    SD_NO_UNROLL for (int i = threadIdx.x; i < kPairs; i += kThreads) place(i);
    __syncthreads();
    if (threadIdx.x < 32) list_groups();
    __syncthreads();
  }

 private:
  SD_INLINE u32& key(int i) { return keys[i / 4].at[i % 4]; }

  // A logit as an integer of the same order, with its expert in the last bits. So no two are equal, even
  // among NaNs, and the lower expert wins a tie. 13 bits of the mantissa are left; the host's own router has
  // 7.
  static SD_INLINE u32 ranked(float logit, int expert) {
    const u32 bits = __float_as_uint(logit);
    return (bits >> 31 ? ~bits : bits | 1u << 31) & ~kIndexMask | kIndexMask - expert;
  }
  static SD_INLINE float logit_of(u32 rank) {
    return __uint_as_float((rank >> 31 ? rank ^ 1u << 31 : ~rank) & ~kIndexMask);
  }

  // One warp; lane j ends up with pick j.
  SD_INLINE void pick(int t, const float* logits, bool live) {
    constexpr int kHeld = ceil_div(kExperts, 32);
    const int lane = threadIdx.x % 32;
    const float gate = kHasShared ? load_from_l2(logits + kExperts) : 0.f;
    u32 ranks[kHeld], mine = 0, best = 0;
    SD_UNROLL for (int i = 0; i < kHeld; ++i) {
      const int own = i * 32 + lane;
      ranks[i] = own < kExperts ? ranked(load_from_l2(logits + own), own) : 0;
    }
    float total = 0;
    SD_UNROLL for (int j = 0; j < kTop; ++j) {
      u32 top = 0;
      SD_UNROLL for (int i = 0; i < kHeld; ++i) top = ranks[i] > top ? ranks[i] : top;
      top = warp_max(top);
      if (j == 0) best = top;
      if (j == lane) mine = top;
      SD_UNROLL for (int i = 0; i < kHeld; ++i) {
        if (!kNormalizes && j == 0 && i * 32 + lane < kExperts)
          total += __expf(logit_of(ranks[i]) - logit_of(best));
        if (ranks[i] == top) ranks[i] = 0;
      }
      if (kNormalizes) total += __expf(logit_of(top) - logit_of(best));
    }
    if (!kNormalizes) total = lane_sum(total);
    if (lane >= kPicks) return;
    const u32 chosen = lane == kTop ? 0 : live ? kIndexMask - (mine & kIndexMask) + 1 : kExperts + 1;
    key(t * kPicks + lane) = chosen > kExperts ? kNone : chosen * 256 + t;
    picked_weight[t * kPicks + lane] =
        lane == kTop ? sigmoid(gate) : __fdividef(__expf(logit_of(mine) - logit_of(best)), total);
    leads[t * kPicks + lane] = -2;  // stays where padding leaves no pair
  }

  // Sorts by counting the smaller keys, which needs neither atomics nor a table of all the experts.
  SD_INLINE void place(int i) {
    const u32 own = key(i);
    int pair = 0, before_expert = 0;
    _Pragma("unroll 4") for (int quad = 0; quad < kQuads; ++quad) {
      const auto others = keys[quad];
      SD_UNROLL for (int j = 0; j < 4; ++j) pair += others.at[j] < own,
          before_expert += others.at[j] < own / 256 * 256;
    }
    if (own == kNone) return;
    token[pair] = own % 256, weight[pair] = picked_weight[i];
    leads[pair] = (pair - before_expert) % kTokens ? -1 : int(own / 256);
  }

  SD_INLINE void list_groups() {
    int found = 0, pairs = 0, of_team[kTeams] = {};
    SD_NO_UNROLL for (int start = 0; start < kPairs; start += 32) {
      const int pair = start + threadIdx.x, lead = pair < kPairs ? leads[pair] : -2;
      const u32 leaders = __ballot_sync(~0u, lead >= 0);
      const int group = found + __popc(leaders & (1u << threadIdx.x) - 1);
      if (lead >= 0) expert[group] = lead - 1, first[group] = pair;
      SD_UNROLL for (int team = 0; team < kTeams; ++team) {
        const bool is_its = lead >= 0 && (kBatch == 1 ? group : lead) % kTeams == team;
        const u32 its = kTeams == 1 ? leaders : __ballot_sync(~0u, is_its);
        if (kTeams > 1 && is_its) listed[team][of_team[team] + __popc(its & (1u << threadIdx.x) - 1)] = group;
        of_team[team] += __popc(its);
      }
      found += __popc(leaders), pairs += __popc(__ballot_sync(~0u, lead > -2));
    }
    if (threadIdx.x > 0) return;
    groups = found, first[found] = pairs;
    SD_UNROLL for (int team = 0; team < kTeams; ++team) groups_of[team] = of_team[team];
  }
};
