// Writes a quantized matrix out in the activations' type, for the stock GEMM. Each weight is rounded once.
//
// A warp takes one panel of kRows rows, and puts eight rows at a time in order in shared memory, so that its
// stores are whole lines.
#include <gemm/quantized.cuh>

struct Params {
  Matrix matrix;
  Element* out;
  int n, k;
};

using Own = Panels<Weights>;
constexpr int kWarps = kThreads / 32, kPitch = kInputBytes + 16, kWarpBytes = Own::kTokensAt + 8 * kPitch;
static_assert(kSharedBytes == kWarps * kWarpBytes);

extern "C" __global__ void __launch_bounds__(kThreads) sd_expand(const __grid_constant__ Params p) {
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, panels = ceil_div(p.k, Own::kK);
  const int own = blockIdx.x * kWarps + warp, first = own / panels * kRows, index = own % panels;
  if (first >= p.n) return;
  char *const panel = shared_memory() + warp * kWarpBytes, *const lines = panel + Own::kTokensAt;

  Own::WeightLoader<32> loader(lane);
  loader.seek([&](int row) { return MatrixRow{p.matrix, lesser(first + row, p.n - 1)}; }, p.k);
  loader.request(panel, index);
  commit_copies(), wait_for_copies<0>();
  SD_UNROLL for (int row = 0; row < kRows; row += 8) {
    __syncwarp();
    Weights::Eight eight;
    eight.read(Own::Landed(panel, index, 0, lane), row / 8);
    SD_UNROLL for (int step = 0; step < kSteps; ++step) {
      u32 w[4];
      eight.expand(w, step);
      const float factor = eight.factor(step / Weights::kStepsAFactor);
      const auto value = [&](int i) {
        return factor * (Weights::kInterleaved ? of_pair(w[i % 4], i / 4) : of_pair(w[i / 2], i % 2));
      };
      Vector<u32, 4> chunk;
      SD_UNROLL for (int j = 0; j < 4; ++j) chunk.at[j] = pack_pair(value(2 * j), value(2 * j + 1));
      store(reinterpret_cast<u32*>(lines + lane / 4 * kPitch) + 4 * Weights::chunk_of(step, lane % 4), chunk);
    }
    __syncwarp();
    SD_UNROLL for (int i = lane / 16; i < 8; i += 2)
      if (const int column = index * Own::kK + lane % 16 * 8; first + row + i < p.n && column < p.k)
        store(p.out + i64(first + row + i) * p.k + column,
              load<8>(reinterpret_cast<const Element*>(lines + i * kPitch) + lane % 16 * 8));
  }
}
