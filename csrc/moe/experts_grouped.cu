// The prefill of quantized experts: the products of all pairs of a token and an expert, sorted by expert.
//
// A block takes up to kTokens pairs of one expert, and kRows of its rows, which the warps divide. When kGated
// it gives SiLU(gate) * up. Blocks that read the same weights are neighbours, and find them in L2.
#include <gemm/quantized.cuh>

struct Params {
  Matrix matrix;  // [experts kHalves n, k]
  const Element* x;
  Element* out;         // [pairs, n]
  const i64* order;     // the pairs, sorted; a pair reads row pair / kPairsARow of x
  const int* bounds;    // expert e has order[bounds[e] : bounds[e + 1]]
  const int* experts;   // of each stretch of up to kTokens pairs; `count` for a spare one
  const int* ends;      // the stretches up to and with each expert's
  int count, n, k;
};

using Own = Panels<Weights>;
constexpr int kWarps = kThreads / 32, kTokensAtOnce = kThreads / 16;
static_assert(kStages >= 2 && kSharedBytes >= kStages * Own::kBytes && kSharedBytes >= 4 * kPlaneFloats);

extern "C" __global__ void __launch_bounds__(kThreads, 2)
    sd_experts_grouped(const __grid_constant__ Params p) {
  const int thread = threadIdx.x, first_row = blockIdx.y * kColumns, expert = p.experts[blockIdx.x];
  if (expert >= p.count) return;
  const int first = p.bounds[expert] + (blockIdx.x - (expert ? p.ends[expert - 1] : 0)) * kTokens;
  const int pairs = lesser(kTokens, p.bounds[expert + 1] - first), steps = ceil_div(p.k, Own::kK);
  const auto panel = [&](int step) { return shared_memory() + step % kStages * Own::kBytes; };

  Own::WeightLoader<kThreads> loader(thread);
  loader.seek(
      [&](int row) {
        const int half = row / kColumns, own = lesser(first_row + row % kColumns, p.n - 1);
        return MatrixRow{p.matrix, (expert * kHalves + half) * p.n + own};
      },
      p.k);
  // The rows that the pairs do not fill keep what they held. It only reaches sums that are dropped.
  int inputs[kTokens / kTokensAtOnce];
  SD_UNROLL for (int i = 0; i < kTokens / kTokensAtOnce; ++i)
    inputs[i] = int(p.order[first + lesser(i * kTokensAtOnce + thread / 16, pairs - 1)]) / kPairsARow;
  const auto request = [&](int step) {
    if (step < steps) {
      loader.request(panel(step), step);
      SD_UNROLL for (int i = 0; i < kTokens / kTokensAtOnce; ++i)
        if (const int token = i * kTokensAtOnce + thread / 16; token < pairs)
          Own::request_token(panel(step), token, p.x + i64(inputs[i]) * p.k, thread, step, p.k);
    }
    commit_copies();
  };

  SD_NO_UNROLL for (int step = 0; step < kStages - 1; ++step) request(step);
  Accumulator<kRows / (16 * kWarps), kWarps> accumulator(thread / 32, thread % 32);
  SD_NO_UNROLL for (int step = 0; step < steps; ++step) {
    wait_for_copies<kStages - 2>();
    __syncthreads();  // this stage has landed, and the one before is spent
    request(step + kStages - 1);
    Own::add(accumulator, panel(step), step);
  }

  __syncthreads();  // the plane takes the ring's place
  float* const plane = reinterpret_cast<float*>(shared_memory());
  accumulator.write(plane);
  __syncthreads();
  for (int i = 4 * thread; i < pairs * kColumns; i += 4 * kThreads) {
    const float* from = plane + i / kColumns * kPlanePitch + i % kColumns;
    const auto sums = load<4>(from), ups = load<4>(from + kGated * kColumns);
    Vector<Element, 4> result;
    SD_UNROLL for (int j = 0; j < 4; ++j)
      result.at[j] = Element(kGated ? silu(sums.at[j]) * ups.at[j] : sums.at[j]);
    if (const int column = first_row + i % kColumns; column < p.n)
      store(p.out + p.order[first + i / kColumns] * p.n + column, result);
  }
}
