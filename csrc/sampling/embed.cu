// The first node of a planned step: each row's token becomes its embedding. One block owns a row.
//
// It is launched without PDL, so everything queued before the step has ended when the step's first early load
// is made.
// Assumes tokens inside the vocabulary and 16-byte aligned rows.
#include <common/common.cuh>

struct Params {
  const int* tokens;
  const Element* table;
  Element* out;
  int hidden;
};

extern "C" __global__ void __launch_bounds__(kThreads) sd_embed(const __grid_constant__ Params p) {
  release_dependents();
  const Element* from = p.table + i64(p.tokens[blockIdx.x]) * p.hidden;
  for (int i = threadIdx.x * 8; i < p.hidden; i += kThreads * 8)
    store(p.out + i64(blockIdx.x) * p.hidden + i, load<8>(from + i));
}
