// Writes each row's key and value to its pages, after the norm and the rotary embedding. With kQueries it
// prepares the queries too, for attention_verify.cu. One warp owns a query head, or a key head and its value.
//
// A value that is not finite would reach the earlier rows of its draft through their weight of 0. So zeros
// take its place, and NaN that of its key, which only the rows that see it meet.
//
// Before the PDL wait: slots, positions and the page table. A row with a negative slot writes nothing.
#include <attention/rotary.cuh>

extern "C" __global__ void __launch_bounds__(kThreads)
    sd_attention_append(const __grid_constant__ Params p) {
  release_dependents();
  const int row = blockIdx.x, head = (blockIdx.y * kThreads + threadIdx.x) / 32 - p.kv_heads;
  const int slot = p.slots[row], position = p.positions[row], heads = kQueries * p.kv_heads * kGroup;
  if (slot < 0 || head >= heads) return wait_for_producer();
  NewHead turned(p, Angles(p, row, position), head < 0 ? Role::kKey : Role::kQuery);
  if (head >= 0) {
    wait_for_producer();
    turned.read(p.q + row * p.q_stride + head * kQueryPitch);
    turned.finish(p);
    return turned.write(p.queries + (i64(row) * heads + head) * kDim);
  }
  const int kv_head = head + p.kv_heads;
  const i64 cached = offset_of(p, page_of(p, slot, position), kv_head, position);
  wait_for_producer();

  turned.read(p.k + row * p.k_stride + kv_head * kDim);
  Element value[kHeld];
  float poison = 0;  // or NaN
  SD_UNROLL for (int j = 0; j < kHeld; ++j)
    value[j] = p.v[row * p.v_stride + kv_head * kDim + element_of(j)], poison += 0.f * float(value[j]);
  poison = lane_sum(poison);
  turned.finish(p);
  SD_UNROLL for (int j = 0; j < kHeld; ++j) {
    if (!holds(j)) continue;
    p.keys[cached + element_of(j)] = poison == 0 ? turned.x[j] : Element(poison);
    p.values[cached + element_of(j)] = poison == 0 ? value[j] : Element(0.f);
  }
}
