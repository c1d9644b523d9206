// The input of an MTP head: the norm of a token's embedding beside that of the state before it. A state goes
// through two norms, the first of which ends the layers that made it, and is null if it has been applied.
// Without tokens, the table holds each row's embedding. One block owns one half of a row.
//
// With kFollows, that state is the row before if it holds the position before, and else in the slot's recent
// states. Otherwise it is the row itself.
//
// It releases the next kernel only after its wait, so all earlier nodes have ended when that one loads early.
// A row with a negative slot gives zeros. Assumes 16-byte aligned rows.
#include <common/common.cuh>

struct Params {
  const int *tokens, *slots, *positions;
  const Element *table, *states;
  const Element* recent;  // [slots, kRecent, kHidden], by position
  const Element *embedding_norm, *final_norm, *state_norm;
  Element* out;
  float eps, final_eps;
};

constexpr int kHeld = ceil_div(kHidden, 8 * kThreads), kWarps = kThreads / 32;
static_assert(kSharedBytes == 2 * kWarps * sizeof(float) && kHidden % 8 == 0);

// A thread's part of a row. Beyond the row's end it holds zeros.
struct Part {
  float at[kHeld][8] = {};

  static SD_INLINE int column(int i) { return (i * kThreads + threadIdx.x) * 8; }

  SD_INLINE void read(const Element* row) {
    SD_UNROLL for (int i = 0; i < kHeld; ++i) {
      if (column(i) >= kHidden) continue;
      const auto run = load<8>(row + column(i));
      SD_UNROLL for (int j = 0; j < 8; ++j) at[i][j] = float(run.at[j]);
    }
  }

  // Scales by 1 + weight. `sums` has a place for each warp.
  SD_INLINE void normalize(const Part& weight, float eps, float* sums) {
    float squares = 0;
    SD_UNROLL for (const auto& run : at) SD_UNROLL for (const float x : run) squares += x * x;
    squares = lane_sum(squares);
    if (threadIdx.x % 32 == 0) sums[threadIdx.x / 32] = squares;
    __syncthreads();
    squares = 0;
    SD_UNROLL for (int warp = 0; warp < kWarps; ++warp) squares += sums[warp];
    const float scale = rsqrtf(squares * (1.f / kHidden) + eps);
    SD_UNROLL for (int i = 0; i < kHeld; ++i)
      SD_UNROLL for (int j = 0; j < 8; ++j) at[i][j] *= scale * (1 + weight.at[i][j]);
  }

  SD_INLINE void write(Element* row) const {
    SD_UNROLL for (int i = 0; i < kHeld; ++i) {
      Vector<Element, 8> run;
      SD_UNROLL for (int j = 0; j < 8; ++j) run.at[j] = Element(at[i][j]);
      if (column(i) < kHidden) store(row + column(i), run);
    }
  }
};

SD_INLINE const Element* state_before(const Params& p, int row, int slot) {
  if (!kFollows) return p.states + i64(row) * kHidden;
  const int position = p.positions[row];
  if (row > 0 && p.slots[row - 1] == slot && p.positions[row - 1] == position - 1)
    return p.states + i64(row - 1) * kHidden;
  return p.recent + (i64(slot) * kRecent + (position + kRecent - 1) % kRecent) * kHidden;
}

extern "C" __global__ void __launch_bounds__(kThreads) sd_mtp_input(const __grid_constant__ Params p) {
  const int row = blockIdx.x;
  const bool is_state = blockIdx.y, has_final = is_state && p.final_norm;
  float* const sums = reinterpret_cast<float*>(shared_memory());
  Part x, final_weight, weight;
  weight.read(is_state ? p.state_norm : p.embedding_norm);
  if (has_final) final_weight.read(p.final_norm);
  wait_for_producer(), release_dependents();

  if (const int slot = p.slots[row]; slot >= 0) {
    x.read(is_state ? state_before(p, row, slot) : p.table + i64(p.tokens ? p.tokens[row] : row) * kHidden);
    if (has_final) x.normalize(final_weight, p.final_eps, sums + kWarps);
    x.normalize(weight, p.eps, sums);
  }
  x.write(p.out + (2 * i64(row) + is_state) * kHidden);
}
