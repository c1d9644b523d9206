// Adds a hash of each span of memory to its sum. A block owns a span. It is launched without PDL.
//
// A thread's state passes through a bijection for each 8 bytes, so a change within 8 bytes always changes the
// sum. Any other change, such as two rows trading places, is missed only by chance. Integer sums do not
// depend on the order of the atomics.
#include <common/common.cuh>

struct Span {
  const Vector<u64, 2>* start;
  i64 count;
  u64 seed;
  i64 sum;  // an index into `sums`
};

struct Params {
  const Span* spans;
  u64* sums;
};

constexpr int kAhead = 8;

SD_INLINE u64 mixed(u64 state) {
  state *= 0x9e3779b97f4a7c15;
  return state ^ state >> 29;
}

extern "C" __global__ void __launch_bounds__(kThreads) sd_checksum(const __grid_constant__ Params p) {
  const Span span = p.spans[blockIdx.x];
  u64 state = mixed(mixed(span.seed * kThreads + threadIdx.x + 1));
  for (int first = threadIdx.x; first < span.count; first += kAhead * kThreads) {
    Vector<u64, 2> loaded[kAhead] = {};
    SD_UNROLL for (int i = 0; i < kAhead; ++i)
      if (first + i * kThreads < span.count) loaded[i] = span.start[first + i * kThreads];
    SD_UNROLL for (int i = 0; i < kAhead; ++i) state =
        mixed(mixed(state + loaded[i].at[0]) + loaded[i].at[1]);
  }
  state = mixed(mixed(state));
  SD_UNROLL for (int bit = 1; bit < 32; bit *= 2) state += __shfl_xor_sync(~0u, state, bit);
  if (threadIdx.x % 32 == 0) atomicAdd(p.sums + span.sum, state);
}
