// The second half of LoRA: shrunk B^T, from what shrink.cu has left. B is read where it lies, as `Factor`s.
//
// If kRankInFours, every rank is a multiple of 4.
#pragma once

#include <gemm/projection.cuh>

struct RowOfB {
  int part, index;
};

// A warp's sums for 16 tokens by 4 kRun outputs. A lane holds kRun neighbouring outputs, of the tokens
// lane / 4 and lane / 4 + 8. Of each 16 ranks it takes 4 neighbours, since their order in the MMA is free.
template <int kRun>
struct Expansion {
  float sums[kRun / 2][4] = {};

  SD_INLINE float at(int eight, int output) const { return sums[output / 2][2 * eight + output % 2]; }

  // Adds the 16 ranks from `first_rank` on. `row_of` finds an output's row, in one of kAmong parts from
  // `first_part` on. It has no branch, so the loads of many calls are in flight together.
  template <int kAmong, typename RowOf>
  SD_INLINE void add(const LowRank& p, int first_rank, int first_token, int tokens, int first_part,
                     RowOf row_of) {
    const int lane = threadIdx.x % 32, rank = first_rank + lane % 4 * 4;
    u32 shrunk[kAmong][4];
    SD_UNROLL for (int part = 0; part < kAmong; ++part) {
      SD_UNROLL for (int eight = 0; eight < 2; ++eight) {
        const i64 token = lesser(first_token + 8 * eight + lane / 4, tokens - 1);
        const Element* const from = p.shrunk + (token * kParts + first_part + part) * kRank + rank;
        const auto own = load<2>(reinterpret_cast<const u32*>(from));
        shrunk[part][eight] = own.at[0], shrunk[part][2 + eight] = own.at[1];
      }
    }
    SD_UNROLL for (int i = 0; i < kRun / 2; ++i) {
      const RowOfB row = row_of(lane / 8 * kRun + 2 * i + lane / 4 % 2);
      const int ranks = p.rank[row.part];
      const Factor* const from = static_cast<const Factor*>(p.b[row.part]) + row.index * ranks + rank;
      Vector<Factor, 4> b = {};
      if (kRankInFours && rank < ranks) b = load<4>(from);
      SD_UNROLL for (int j = 0; j < 4 * !kRankInFours; ++j)
        if (rank + j < ranks) b.at[j] = from[j];
      const u32 low = pack_pair(float(b.at[0]), float(b.at[1])), high = pack_pair(float(b.at[2]), float(b.at[3]));
      SD_UNROLL for (int part = 0; part < kAmong; ++part) {
        const bool is_own = kAmong == 1 || row.part == first_part + part;
        mma(sums[i], shrunk[part], is_own ? low : 0, is_own ? high : 0);
      }
    }
  }
};
