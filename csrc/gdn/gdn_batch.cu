// GDN for batches that fill the GPU: the state streams through a ring, and the stream does not stop between
// heads or rows.
//
// A block owns one key head, with its conv state and its kGroup value heads, in every `stride`-th row; 32
// rows at most.
// A *pass* is 32 columns of a head. Each thread copies just what it will read, so the ring needs no barrier.
// The copy engine measures no faster here, for the reads or the writes.
//
// With kBuffered, a row leaves its state as it is and buffers its update, until it has that many. The next
// one writes the state. A row's two slots are then the same.
//
// Before the PDL wait: the small weights; if kEarly, also the slots, both states and the buffer, which no
// earlier node may write.
// Otherwise the first read slot is peeked at and its state prefetched. Assumes an FP32 state with 16-byte
// runs of keys.
#include <gdn/gdn.cuh>
#include <gdn/gdn_buffer.cuh>

struct Params {
  Operands operands;
  Update* updates;  // [slots, key heads, kBuffered]
  int* counts;  // [slots, key heads]
};

constexpr int kPasses = kValueDim / 32, kRowPasses = kGroup * kPasses, kValues = kGroup * kValueDim;
static_assert(kThreads == 256 && kWidth == 4 && kValueDim % 32 == 0 && kGroup <= kThreads / 32);

struct Shared {
  float ring[kStages][32][kKeyDim];
  float mixed[2][2 * kKeyDim + kValues];  // for even and odd rows; the outputs take the place of v
};
static_assert(sizeof(Shared) + 2 * kBuffered * sizeof(Update) == kSharedBytes);

extern "C" __global__ void __launch_bounds__(kThreads, kValues <= 256 ? 2 : 1)
    sd_gdn_batch(const __grid_constant__ Params params) {
  if (kEarly) release_dependents();
  const Operands& p = params.operands;
  Shared& shared = *reinterpret_cast<Shared*>(shared_memory());
  const auto buffered_of = [&](int i) { return reinterpret_cast<Update*>(&shared + 1) + i % 2 * kBuffered; };
  const int key_head = blockIdx.x % p.key_heads, first_row = blockIdx.x / p.key_heads,
            stride = gridDim.x / p.key_heads;
  if (first_row >= lesser(stride, p.rows)) return wait_for_producer();
  const int rows = ceil_div(p.rows - first_row, stride), warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  const auto state_of = [&](int slot, int pass) {
    return p.state + slot * p.state_slot_stride + (key_head * kGroup + pass / kPasses) * p.state_head_stride +
           (pass % kPasses * 32 + threadIdx.x / 8) * p.state_row_stride;
  };

  // Lane h has the gates of head h, and warp h applies its norm.
  const int gated_head = key_head * kGroup + lesser(lane, kGroup - 1),
            first_output = (key_head * kGroup + warp) * kValueDim + lane;
  Conv<kValues> conv(p, key_head, key_head * kValues);
  const ALog a_log = p.a_log[gated_head];
  const DtBias dt_bias = p.dt_bias[gated_head];
  NormWeight norm_weight[kPasses];
  const auto read_norm = [&] {
    SD_UNROLL for (int i = 0; i < kNorm * kPasses; ++i) norm_weight[i] = p.norm_weight[i * 32 + lane];
  };
  if (!kBuffered) read_norm();  // else it would spill
  if (!kEarly) {
    if (const int guess = checked(p, peek(p.read_slots + first_row)); guess >= 0)
      SD_NO_UNROLL for (int pass = 0; pass < lesser(kStages, kRowPasses); ++pass)
        SD_UNROLL for (int i = 0; i < kKeys; i += 4) prefetch_to_l2(state_of(guess, pass) + key_of(i));
    wait_for_producer(), release_dependents();
  }

  // Lane i has the slots of the block's row i, and its count of updates.
  const int read_slots = lane < rows ? checked(p, p.read_slots[first_row + lane * stride]) : -1;
  const int write_slots = lane < rows ? checked(p, p.write_slots[first_row + lane * stride]) : -1;
  const auto read_slot_of = [&](int i) { return i < rows ? __shfl_sync(~0u, read_slots, i) : -1; };
  const auto owner_of = [&](int slot) { return i64(slot) * p.key_heads + key_head; };
  const int counts = kBuffered && read_slots >= 0 ? params.counts[owner_of(read_slots)] : 0;
  const auto count_of = [&](int i) { return kBuffered ? __shfl_sync(~0u, counts, i) : 0; };
  // Calls move(shared, global) for updates `first` to `end` of row i. A place is always the same thread's.
  const auto for_each_run = [&](int i, int slot, int first, int end, auto move) {
    constexpr int kFloats = sizeof(Update) / 4;
    float *const near = buffered_of(i)->k, *const far = params.updates[owner_of(slot) * kBuffered].k;
    SD_NO_UNROLL for (int at = threadIdx.x * 4; at < end * kFloats; at += kThreads * 4)
      if (at >= first * kFloats) move(near + at, far + at);
  };
  // A row ahead, in one group with the next request.
  const auto request_updates = [&](int i, int slot) {
    for_each_run(i, slot, 0, count_of(i), [](auto near, auto far) { copy_async(near, far, true); });
  };
  int requested = 0;
  const auto request = [&] {
    const int slot = read_slot_of(requested / kRowPasses);
    const float* const from = state_of(slot, requested % kRowPasses);
    float* const to = shared.ring[requested % kStages][threadIdx.x / 8];
    if (slot >= 0)
      SD_UNROLL for (int i = 0; i < kKeys; i += 4) copy_async(to + key_of(i), from + key_of(i), true);
    commit_copies();
    ++requested;
  };
  Element a, b;
  const auto read_token = [&](int row) {
    conv.read_token(p, row), a = p.a[row * p.a_stride + gate_of(gated_head)],
                             b = p.b[row * p.b_stride + gate_of(gated_head)];
  };
  if (const int slot = read_slot_of(0); slot >= 0) conv.read_history(p, slot), request_updates(0, slot);
  if (!kEarly) read_token(first_row);
  SD_NO_UNROLL for (int stage = 0; stage < kStages; ++stage) request();
  if (kEarly) wait_for_producer(), read_token(first_row);

  SD_NO_UNROLL for (int i = 0, row = first_row; i < rows; ++i, row += stride) {
    const bool live = read_slot_of(i) >= 0;
    const int write_slot = kBuffered ? read_slot_of(i) : live ? __shfl_sync(~0u, write_slots, i) : -1;
    float* const mixed = shared.mixed[i % 2];
    const int count = count_of(i);
    Update* const own = buffered_of(i) + count;
    const bool buffers = count < kBuffered && write_slot >= 0;
    conv.apply(mixed);
    if (write_slot >= 0) conv.write_history(p, write_slot, true);
    const float decays = decay_of(a_log, dt_bias, a), betas = sigmoid(float(b));
    if (const int slot = read_slot_of(i + 1); slot >= 0)
      conv.read_history(p, slot), read_token(row + stride), request_updates(i + 1, slot);
    Element z[kPasses];
    if (warp < kGroup)
      SD_UNROLL for (int j = 0; j < kNorm * kPasses; ++j) z[j] =
          p.z[row * p.z_stride + z_of(first_output) + j * 32];
    if (kBuffered) wait_for_copies<lesser(kStages, kRowPasses) - 1>();
    __syncthreads();

    Vector<float, 4> q[kKeys / 4], k[kKeys / 4];
    float kk = 0, qq = 0, kq = 0;
    SD_UNROLL for (int r = 0; r < kKeys / 4; ++r) {
      q[r] = load<4>(mixed + key_of(4 * r)), k[r] = load<4>(mixed + kKeyDim + key_of(4 * r));
      SD_UNROLL for (int j = 0; j < 4; ++j) kk += k[r].at[j] * k[r].at[j], qq += q[r].at[j] * q[r].at[j],
          kq += k[r].at[j] * q[r].at[j];
    }
    const KeyScales scales(p, kk, qq, kq);
    if (buffers && threadIdx.x < kKeyDim) own->k[threadIdx.x] = mixed[kKeyDim + threadIdx.x];
    if (buffers && threadIdx.x < kGroup) own->decay[threadIdx.x] = decays;

    SD_NO_UNROLL for (int pass = 0; pass < kRowPasses; ++pass) {
      const float decay = __shfl_sync(~0u, decays, pass / kPasses),
                  beta = __shfl_sync(~0u, betas, pass / kPasses);
      float* const v = mixed + 2 * kKeyDim + pass * 32 + threadIdx.x / 8;
      Vector<float, 4> state[kKeys / 4];
      float sk = 0, sq = 0, delta;
      const float* const column = shared.ring[(i * kRowPasses + pass) % kStages][threadIdx.x / 8];
      wait_for_copies<kStages - 1>();
      SD_UNROLL for (int r = 0; r < kKeys / 4; ++r) state[r] = load<4>(column + key_of(4 * r));
      SD_NO_UNROLL for (const Update* old = buffered_of(i); old < own; ++old) {
        const float old_decay = old->decay[pass / kPasses];
        const float old_delta = old->delta[pass * 32 + threadIdx.x / 8];
        SD_UNROLL for (int r = 0; r < kKeys / 4; ++r)
          apply_update(state[r], old_decay, load<4>(old->k + key_of(4 * r)), old_delta);
      }
      SD_UNROLL for (int r = 0; r < kKeys / 4; ++r)
        SD_UNROLL for (int j = 0; j < 4; ++j) sk += state[r].at[j] * k[r].at[j],
            sq += state[r].at[j] * q[r].at[j];
      const float output = scales.solve(decay, beta, *v, sk, sq, delta);
      __syncwarp();
      request();
      if (lane % 8 == 0) *v = output;
      if (buffers && lane % 8 == 0) own->delta[pass * 32 + threadIdx.x / 8] = delta;
      if (buffers || write_slot < 0) continue;
      SD_UNROLL for (int r = 0; r < kKeys / 4; ++r) {
        apply_update(state[r], decay, k[r], delta);
        store_once(state_of(write_slot, pass) + key_of(4 * r), state[r].at);
      }
    }
    __syncthreads();

    if (buffers)
      for_each_run(i, write_slot, count, count + 1, [](auto near, auto far) { store(far, load<4>(near)); });
    if (kBuffered && write_slot >= 0 && threadIdx.x == 0)
      params.counts[owner_of(write_slot)] = buffers ? count + 1 : 0;
    if (warp >= kGroup) continue;
    if (kBuffered) read_norm();
    float outputs[kPasses], squares = 0;
    SD_UNROLL for (int j = 0; j < kPasses; ++j) outputs[j] =
        mixed[2 * kKeyDim + warp * kValueDim + j * 32 + lane],
                                                squares += outputs[j] * outputs[j];
    const float scale = rsqrtf(lane_sum(squares) * (1.f / kValueDim) + p.eps);
    SD_UNROLL for (int j = 0; j < kPasses; ++j) {
      const float result =
          kNorm ? outputs[j] * scale * float(norm_weight[j]) * silu(float(z[j])) : outputs[j];
      p.out[row * p.out_stride + first_output + j * 32] = Element(live ? result : 0.f);
    }
  }
}
