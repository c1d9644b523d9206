// GDN with the state in registers: the shortest way from a token to its output, for any layout of the state.
//
// One cluster owns a sequence's key head, and so the conv state that its kGroup value heads share. A block
// takes 1 / kSplits of the columns of one value head. Without clusters, one block takes all the heads in turn
// (kHeads == kGroup).
//
// Before the PDL wait: the small weights; if kEarly, also the slots and both states, which no earlier node
// may write.
// If kGuesses, the read slot is peeked at and its states prefetched. They are read after the wait, while the
// slot is.
#include <gdn/gdn_registers.cuh>

using Params = Operands;

constexpr int kCluster = kGroup / kHeads * kSplits, kWarps = kThreads / 32, kColumns = kValueDim / kSplits;
constexpr bool kSends = kNorm && kSplits > 1;  // the blocks of a head exchange their squares
static_assert(kThreads * kHeld == kColumns * 8 && (kHeads == 1 || kCluster == 1));

struct Shared {
  float mixed[2 * kKeyDim + kHeads * kColumns];
  float squares[kHeads][kSplits * kWarps];
  Barrier squares_in;
};
static_assert(sizeof(Shared) <= kSharedBytes);

extern "C" __global__ void __launch_bounds__(kThreads, kBlocksPerSm)
    sd_gdn_decode(const __grid_constant__ Params p) {
  if (kEarly) release_dependents();
  Shared& shared = *reinterpret_cast<Shared*>(shared_memory());
  if constexpr (kSends) {
    if (threadIdx.x == 0)
      shared.squares_in.start(1), shared.squares_in.arrive_expecting(sizeof shared.squares),
          publish_barriers();
    cluster_arrive();
  }
  const int rank = blockIdx.x % kCluster, split = rank % kSplits, lane = threadIdx.x % 32;
  const int key_head = blockIdx.x / kCluster % p.key_heads, row = blockIdx.x / kCluster / p.key_heads;
  const int first_head = key_head * kGroup + rank / kSplits;
  const int held = threadIdx.x / 8 * kHeld, column = split * kColumns + held;
  const bool emits = lane % 8 < kHeld;  // each of a column group's first lanes finishes one of its columns
  const int emitted = column + (emits ? lane % 8 : 0);

  const int guess = kGuesses ? checked(p, peek(p.read_slots + row)) : -1;
  Conv<kHeads * kColumns> conv(p, key_head, first_head * kValueDim + split * kColumns);
  ALog a_log = p.a_log[first_head];
  DtBias dt_bias = p.dt_bias[first_head];
  const NormWeight norm_weight = kNorm ? p.norm_weight[emitted] : NormWeight{};
  StateTile state;
  if (guess >= 0) {
    conv.for_each_old(p, guess, [](History&, const History* from) { prefetch_to_l2(from); });
    state.for_each_run(p, guess, first_head, column, [](const State* from, auto) { prefetch_to_l2(from); });
  }
  if (kSends) cluster_wait();  // every block has started its barrier

  Element a, b, z;
  const auto read_gates = [&](int head) {
    a = p.a[row * p.a_stride + gate_of(head)], b = p.b[row * p.b_stride + gate_of(head)];
    if (kNorm) z = p.z[row * p.z_stride + z_of(head * kValueDim) + emitted];
  };
  const auto read_states = [&](int slot) {
    conv.read_history(p, slot), state.read(p, slot, first_head, column);
  };
  if (!kEarly) wait_for_producer(), release_dependents();
  const Slot slots[] = {p.read_slots[row], p.write_slots[row]};
  if (!kEarly) conv.read_token(p, row), read_gates(first_head);
  if (guess >= 0) read_states(guess);
  const int read_slot = checked(p, slots[0]), write_slot = checked(p, slots[1]);
  if (read_slot >= 0 && read_slot != guess) read_states(read_slot);
  if (kEarly) wait_for_producer(), conv.read_token(p, row), read_gates(first_head);

  Element* const out = p.out + row * p.out_stride + emitted;
  if (read_slot < 0) {
    for (int h = 0; h < kHeads && emits; ++h) out[(first_head + h) * kValueDim] = Element(0.f);
    return;
  }
  conv.apply(shared.mixed);
  __syncthreads();
  if (kCluster > 1 && kConvWidth) cluster_arrive();  // the block has read the conv state, and has used it

  SD_NO_UNROLL for (int h = 0; h < kHeads; ++h) {
    const int head = first_head + h;
    if (h > 0) {
      state.read(p, read_slot, head, column);
      read_gates(head);
      a_log = p.a_log[head], dt_bias = p.dt_bias[head];
    }
    const float decay = decay_of(a_log, dt_bias, a), beta = sigmoid(float(b));

    float delta[kHeld], result;
    const float* const v = shared.mixed + 2 * kKeyDim + h * kColumns + held;
    float squares = state.solve(KeyScales::of(p, shared.mixed), shared.mixed, v, decay, beta, delta, result);
    if (kNorm) {
      squares = lane_sum<8, 32>(squares);
      float* const mine = &shared.squares[h][split * kWarps + threadIdx.x / 32];
      if (lane < kSplits) {
        if constexpr (kSends) send(rank - split + lane, mine, squares, shared.squares_in);
        else *mine = squares;
      }
    }

    if (write_slot >= 0)
      state.update(shared.mixed + kKeyDim, decay, delta), state.write(p, write_slot, head, column);
    if constexpr (kSends) shared.squares_in.wait(0);
    else if (kNorm) __syncthreads();

    if (kNorm) {
      float total = 0;
      SD_UNROLL for (int i = 0; i < kSplits * kWarps; ++i) total += shared.squares[h][i];
      result *= rsqrtf(total * (1.f / kValueDim) + p.eps) * float(norm_weight) * silu(float(z));
    }
    if (emits) out[head * kValueDim] = Element(result);
  }

  if (kCluster > 1 && kConvWidth) cluster_wait();
  if (write_slot >= 0) conv.write_history(p, write_slot, rank == 0);
}
