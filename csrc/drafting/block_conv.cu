// DFlash2's causal convolution along the rows of a sequence's block. A tap's weight is the sum of a part for
// each feature, and one that the row gives for each group of features. A thread owns one output.
//
// Before the PDL wait: nothing.
#include <common/common.cuh>

struct Params {
  const Element* x;
  const Element* base;      // [taps, features]
  const Element* dynamic;   // [rows, taps, groups], with `dynamic_stride` between rows
  const Element* residual;  // or null
  Element* out;
  int features, group, taps, width, dynamic_stride;
};

extern "C" __global__ void __launch_bounds__(kThreads) sd_block_conv(const __grid_constant__ Params p) {
  release_dependents(), wait_for_producer();
  const int row = blockIdx.x, feature = blockIdx.y * kThreads + threadIdx.x;
  if (feature >= p.features) return;
  const i64 at = i64(row) * p.features + feature;
  const Element* const dynamic = p.dynamic + i64(row) * p.dynamic_stride + feature / p.group;
  float sum = p.residual ? float(p.residual[at]) : 0.f;
  for (int tap = 0; tap < lesser(p.taps, row % p.width + 1); ++tap) {
    const int first = tap * p.features;
    sum += (float(p.base[first + feature]) + float(dynamic[first / p.group])) * float(p.x[at - first]);
  }
  p.out[at] = Element(sum);
}
