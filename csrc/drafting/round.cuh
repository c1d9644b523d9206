// What the two ends of a round's verify step share. One warp owns a sequence, and a lane one of its rows.
#pragma once

#include <common/common.cuh>

struct Limits {
  int end;       // the first position that the sequence does not reach
  int drafts;    // the most that it takes in a round
  int logprobs;  // the floats that it reports for each token
  int stops[kStops];
};

struct Round {
  int *tokens, *slots, *positions, *turns;  // of each sequence
  const Limits* limits;
  const int* drafts;  // [depth, sequences]
  int *row_tokens, *row_slots, *row_positions;
  int depth, width;

  SD_INLINE int draft(int index) const { return drafts[index * gridDim.x + blockIdx.x]; }
  SD_INLINE int row() const { return blockIdx.x * width + threadIdx.x; }
};

static_assert(kThreads == 32);
