// LoRA's expansion as the term of a projection, whose threads then finish their outputs in the MMA's order.
//
// A tile is cut into *patches*, each of one `Expansion`, which the warps take in turn. A tile may run on from
// one part into the next if kStraddles.
#pragma once

#include <lora/expansion.cuh>

struct LowRankTerm {
  template <int kTeam>
  struct Share {
    static constexpr int kRun = kWidth == 4 ? 4 : 2, kAcross = ceil_div(kColumns, 4 * kRun);
    static constexpr int kPatches = ceil_div(kAcross * ceil_div(kTokens, 16), kTeam / 32);  // for each warp
    static constexpr int kSteps = kRun / kWidth, kEach = (kTokens > 8 ? 2 : 1) * kSteps;    // rounds a patch
    static constexpr int kRounds = kPatches * kEach, kAtOnce = kPatches * kHalves > 4 ? 1 : 4;
    Vector<Element, kWidth> terms[kRounds][kHalves];

    SD_INLINE Share(const Operands& p, Span span, int thread) {
      if (!is_inside(corner(0, thread))) return;
      Expansion<kRun> sums[kPatches][kHalves];
      _Pragma("unroll kAtOnce") for (int rank = 0; rank < kRank; rank += 16) {
        SD_UNROLL for (int patch = 0; patch < kPatches; ++patch) {
          const Place at = corner(patch, thread);
          SD_UNROLL for (int half = 0; half < kHalves; ++half) {
            const auto row_of = [&](int output) {
              const int column = lesser(span.first + at.offset + output, span.end - 1);
              const int part = part_of(p, half, kStraddles ? column : span.first);
              return RowOfB{part, kGated ? column : column - p.first_column[part]};
            };
            sums[patch][half].template add<kStraddles ? kParts : 1>(
                p.low_rank, rank, at.token, kTokens, kStraddles ? 0 : part_of(p, half, span.first), row_of);
          }
        }
      }
      SD_UNROLL for (int round = 0; round < kRounds; ++round)
        SD_UNROLL for (int half = 0; half < kHalves; ++half)
          SD_UNROLL for (int j = 0; j < kWidth; ++j) terms[round][half].at[j] =
              Element(sums[round / kEach][half].at(round % kEach / kSteps, round % kSteps * kWidth + j));
    }

    static SD_INLINE Place corner(int patch, int thread) {
      const int index = patch * (kTeam / 32) + thread / 32;
      return {index / kAcross * 16, index % kAcross * 4 * kRun};
    }

    static SD_INLINE Place place(int round, int thread) {
      const Place at = corner(round / kEach, thread);
      return {at.token + round % kEach / kSteps * 8 + thread % 32 / 4,
              at.offset + thread % 4 * kRun + round % kSteps * kWidth};
    }

    static SD_INLINE bool is_inside(Place at) { return at.token < kTokens && at.offset < kColumns; }

    SD_INLINE float added_to(float value, int round, int half, int j) const {
      return value + float(terms[round][half].at[j]);
    }
  };
};
