// Ends a round's verify step. A sequence takes the model's choices up to the first that is not its draft, or
// that ends it. They go to the output ring at its turn, and are counted for its penalties. The last becomes
// its next input. A sequence that has ended becomes padding, so the rounds that are queued leave it alone.
//
// Before the PDL wait: nothing.
#include <drafting/round.cuh>

struct Params {
  Round round;
  const int* choices;     // of each row
  const float* logprobs;  // [rows, kLogprobs]
  const int* marked;      // of each slot, `marked_stride` apart; null without a sampler
  u32* marks;             // [slots, vocabulary]
  int* accepted;          // [sequences, 3]: the slot, its first row and the count, for gdn_accept.cu
  int* output_ring;       // [ring_depth, rows], in pinned host memory
  float* logprob_ring;    // [ring_depth, rows, kLogprobs]
  int marked_stride, vocabulary, ring_depth;
};

extern "C" __global__ void __launch_bounds__(kThreads) sd_round_accept(const __grid_constant__ Params p) {
  wait_for_producer();
  const Round& round = p.round;
  const int sequence = blockIdx.x, index = threadIdx.x, first_row = sequence * round.width;
  const int slot = round.slots[sequence], position = round.positions[sequence], turn = round.turns[sequence];
  const Limits& limits = round.limits[sequence];
  const bool is_live = index < round.width && round.row_slots[round.row()] >= 0;
  const int choice = is_live ? p.choices[round.row()] : kNoToken;
  bool ends = choice == kNoToken || position + index + 1 == limits.end;
  SD_UNROLL for (const int stop : limits.stops) ends |= choice == stop;
  const bool has_draft = __ballot_sync(~0u, is_live) >> index & 2;
  const u32 misses = __ballot_sync(~0u, ends || !has_draft || choice != round.draft(index));
  const int count = slot < 0 ? 0 : __popc(misses ^ (misses - 1));

  const i64 place = i64(turn % p.ring_depth) * gridDim.x * round.width + first_row;
  if (index < round.width) p.output_ring[place + index] = index < count ? choice : kNotTaken;
  for (int i = 0; i < count; ++i) {
    for (int j = index; j < limits.logprobs; j += 32)
      p.logprob_ring[(place + i) * kLogprobs + j] = p.logprobs[(first_row + i) * kLogprobs + j];
    const int token = __shfl_sync(~0u, choice, i);
    if (index == 0 && token != kNoToken && p.marked && p.marked[slot * p.marked_stride]) {
      u32& mark = p.marks[i64(slot) * p.vocabulary + token];
      mark = mark + kCounted > mark ? mark + kCounted : mark;
    }
  }
  if (index == 0) {
    int* const accepted = p.accepted + 3 * sequence;
    accepted[0] = slot, accepted[1] = first_row, accepted[2] = count;
    round.turns[sequence] = (turn + 1) % p.ring_depth;
  }
  if (index != count - 1) return;
  round.positions[sequence] = position + count;
  if (ends) round.slots[sequence] = -1;
  else round.tokens[sequence] = choice;
}
