// Joins the splits of attention_decode.cu or attention_verify.cu in a fixed order, and applies the output
// gate.
//
// kLanes neighbouring threads own four outputs and share out the splits, so all loads are in flight at once.
//
// Before the PDL wait: slots and positions, as in attention_decode.cu.
#include <attention/attention.cuh>

constexpr int kHeld = ceil_div(kSplits, kLanes);

extern "C" __global__ void __launch_bounds__(kThreads) sd_attention_merge(const __grid_constant__ Params p) {
  release_dependents();
  const int heads = p.kv_heads * kGroup, thread = blockIdx.x * kThreads + threadIdx.x, lane = thread % kLanes,
            row = blockIdx.y;
  const int first = thread / kLanes * 4, head = lesser(first / kDim, heads - 1), column = first % kDim;
  const int dealt = kByLength ? p.splits[row / kWidth] : kSplits;
  const int splits = p.slots[row] < 0 ? 0 : busy_splits(p.positions[row] - row % kWidth, dealt);
  wait_for_producer();

  const HeadOutput output(p, row, head, column);
  Vector<float, 4> parts[kHeld] = {}, sum = {};
  float logs[kHeld], peak = negative_infinity(), total = 0;
  SD_UNROLL for (int i = 0; i < kHeld; ++i) {
    const int split = i * kLanes + lane;
    const float* from = partial_of(p, row, head, split);
    logs[i] = split < splits ? from[kDim] : negative_infinity();
    if (split < splits) parts[i] = load<4>(from + column);
  }
  SD_UNROLL for (int i = 0; i < kHeld; ++i) peak = fmaxf(peak, logs[i]);
  peak = lane_max<1, kLanes>(peak);
  SD_UNROLL for (int i = 0; i < kHeld; ++i) {
    const float weight = exp2f(logs[i] - peak);
    total += weight;
    SD_UNROLL for (int j = 0; j < 4; ++j) sum.at[j] += weight * parts[i].at[j];
  }
  total = lane_sum<1, kLanes>(total);
  SD_UNROLL for (int j = 0; j < 4; ++j) sum.at[j] = __fdividef(lane_sum<1, kLanes>(sum.at[j]), total);
  if (lane > 0 || first >= heads * kDim) return;
  if (splits) output.write(sum);
  else output.clear();
}
