// Copies the residual stream into some columns of a drafter's features, since the next layer may overwrite
// it. One block owns a row.
//
// Before the PDL wait: nothing. Assumes 16-byte aligned rows.
#include <common/common.cuh>

struct Params {
  const Element* hidden;
  Element* out;
  int width, out_stride;
};

extern "C" __global__ void __launch_bounds__(kThreads) sd_tap(const __grid_constant__ Params p) {
  release_dependents(), wait_for_producer();
  for (int i = threadIdx.x * 8; i < p.width; i += kThreads * 8)
    store(p.out + i64(blockIdx.x) * p.out_stride + i, load<8>(p.hidden + i64(blockIdx.x) * p.width + i));
}
