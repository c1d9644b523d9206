// Inline PTX behind named functions; gemm/wgmma.cuh has the rest. Below sm_90 the PDL calls do nothing and
// clusters do not exist.
#pragma once

#define SD_INLINE __device__ __forceinline__
#define SD_UNROLL _Pragma("unroll")
#define SD_NO_UNROLL _Pragma("unroll 1")

using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;

SD_INLINE char* shared_memory() {
  extern __shared__ __align__(1024) char memory[];
  return memory;
}

SD_INLINE u32 shared_address(const void* pointer) { return u32(__cvta_generic_to_shared(pointer)); }

// A barrier for the block's first kCount threads.
template <int kCount>
SD_INLINE void sync_threads() {
  asm volatile("bar.sync 1, %0;" ::"n"(kCount) : "memory");
}

SD_INLINE u32 warp_max(u32 value) {
  asm volatile("redux.sync.max.u32 %0, %0, 0xffffffff;" : "+r"(value));
  return value;
}

SD_INLINE u32 warp_min(u32 value) {
  asm volatile("redux.sync.min.u32 %0, %0, 0xffffffff;" : "+r"(value));
  return value;
}

// The same value, in a register. The assembler would work it out again in each turn of a loop.
SD_INLINE int pinned(int value) { return __shfl_sync(~0u, value, threadIdx.x); }

// The same for a warp's pointer, which would come from slow special registers.
SD_INLINE char* pinned(char* shared) {
  return static_cast<char*>(__cvta_shared_to_generic(__shfl_sync(~0u, shared_address(shared), 0)));
}

// Programmatic dependent launch (PDL).

// Lets the next kernel start once every block of this one has got here.
SD_INLINE void release_dependents() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Returns when the previous kernel has ended and its writes are visible.
SD_INLINE void wait_for_producer() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Clusters.

// Arriving publishes no writes. A release to the whole cluster would wait for every store to global memory.
SD_INLINE void cluster_arrive() {
#if __CUDA_ARCH__ >= 900
  asm volatile("barrier.cluster.arrive.relaxed.aligned;" ::: "memory");
#endif
}

// Makes the next arrival publish this thread's writes to its own block's shared memory.
SD_INLINE void publish_shared() {
#if __CUDA_ARCH__ >= 900
  asm volatile("fence.release.sync_restrict::shared::cta.cluster;" ::: "memory");
#endif
}

SD_INLINE void cluster_wait() {
#if __CUDA_ARCH__ >= 900
  asm volatile("barrier.cluster.wait.acquire.aligned;" ::: "memory");
#endif
}

// The same place in the shared memory of another block of the cluster.
template <typename T>
SD_INLINE T* in_block(int rank, T* pointer) {
#if __CUDA_ARCH__ >= 900
  asm("mapa.u64 %0, %0, %1;" : "+l"(pointer) : "r"(rank));
#endif
  return pointer;
}

// Asynchronous 16-byte copies into shared memory. They read through L2 alone, so they are coherent.
// A copy that is not `valid` reads nothing and writes zeros.
// There is no L2 eviction hint: with one, NVRTC before 13.4 can emit an illegal instruction for sm_90.

SD_INLINE void copy_async(void* to, const void* from, bool valid) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)), "l"(from),
               "r"(valid ? 16 : 0)
               : "memory");
}

// Without a branch.
SD_INLINE void copy_async_if(bool wanted, void* to, const void* from, bool valid = true) {
  asm volatile("{.reg .pred p; setp.ne.u32 p, %3, 0; @p cp.async.cg.shared.global [%0], [%1], 16, %2;}"
               ::"r"(shared_address(to)), "l"(from), "r"(valid ? 16 : 0), "r"(int(wanted))
               : "memory");
}

// 4, 8 or 16 bytes, of which all but the first `bytes` become zeros. It reads through L1, so it is for
// weights alone.
template <int kBytes>
SD_INLINE void copy_few_async_if(bool wanted, void* to, const void* from, int bytes) {
  asm volatile("{.reg .pred p; setp.ne.u32 p, %3, 0; @p cp.async.ca.shared.global [%0], [%1], %4, %2;}"
               ::"r"(shared_address(to)), "l"(from), "r"(bytes), "r"(int(wanted)), "n"(kBytes)
               : "memory");
}

SD_INLINE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Returns when at most kPending of this thread's committed groups are still in flight.
template <int kPending>
SD_INLINE void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// Hints. They may come before the PDL wait, whoever writes the data.

SD_INLINE void prefetch_to_l2(const void* from) { asm volatile("prefetch.global.L2 [%0];" ::"l"(from)); }

// `bytes` is a multiple of 16. Below sm_90 it does nothing.
SD_INLINE void prefetch_to_l2(const void* from, int bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes));
#endif
}

// A value that may yet change, read past L1 so that no stale line is left there.
template <typename T>
SD_INLINE T peek(const T* from) {
  return *static_cast<const volatile T*>(from);
}

// For what a kernel that has ended wrote after this SM's L1 was last cleared.
SD_INLINE float load_from_l2(const float* from) {
  float value;
  asm volatile("ld.global.cg.f32 %0, [%1];" : "=f"(value) : "l"(from) : "memory");
  return value;
}

// Stores what will not be read again soon, so that it is the first to leave L2.
SD_INLINE void store_once(float* to, const float (&value)[4]) {
  asm volatile("st.global.cs.v4.f32 [%0], {%1,%2,%3,%4};" ::"l"(to), "f"(value[0]), "f"(value[1]),
               "f"(value[2]), "f"(value[3]));
}

// The copy engine (TMA) and the barriers that it reports to. These need sm_90.

constexpr u64 kEvictFirst = 0x12f0000000000000, kEvictNormal = 0x1000000000000000;  // L2 policies

// True for one lane of the warp. Behind it, a request needs no loop over the lanes.
SD_INLINE bool is_elected() {
  u32 elected;
  asm volatile("{.reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p;}" : "=r"(elected));
  return elected;
}

struct alignas(64) TensorMap {
  u64 opaque[16];
};

struct Barrier {
  u64 state;

  SD_INLINE void start(int arrivals) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals) : "memory");
  }

  SD_INLINE void arrive() {
    asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
  }

  // The phase then also lasts until that many bytes have landed.
  SD_INLINE void arrive_expecting(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(shared_address(this)), "r"(bytes)
                 : "memory");
  }

  // Arrives once the asynchronous copies that this thread has begun have landed.
  SD_INLINE void arrive_when_copied() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(shared_address(this)) : "memory");
  }

  // Returns when the phase is over. The barrier must be in that phase or the next. After seconds of waiting,
  // it traps.
  SD_INLINE void wait(int phase) {
    SD_NO_UNROLL for (u32 over, tries = 0;; ++tries) {
      asm volatile("{.reg .pred p; mbarrier.try_wait.parity.shared.b64 p, [%1], %2; selp.u32 %0, 1, 0, p;}"
                   : "=r"(over)
                   : "r"(shared_address(this)), "r"(phase & 1)
                   : "memory");
      if (over) return;
      if (tries == 1 << 26) __trap();
    }
  }
};

// Writes to the same place in a block of the cluster, and counts as four bytes landed at its barrier.
SD_INLINE void send(int rank, float* to, float value, Barrier& barrier) {
  asm volatile(
      "{.reg .u32 to, barrier; mapa.shared::cluster.u32 to, %1, %0; mapa.shared::cluster.u32 barrier, %3, %0;"
      "st.async.shared::cluster.mbarrier::complete_tx::bytes.f32 [to], %2, [barrier];}"
      ::"r"(rank), "r"(shared_address(to)), "f"(value), "r"(shared_address(&barrier))
      : "memory");
}

// Shows the copy engine, and the cluster, the barriers that this thread has started.
SD_INLINE void publish_barriers() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }

// Orders this thread's writes to shared memory before what the copy engine and wgmma do with it next.
SD_INLINE void publish_to_engines() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

SD_INLINE void prefetch_map(const TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

// Copies the map's box from a row and a panel on. What lies outside the tensor becomes zeros. Data that is
// read `once` is the first to leave L2.
SD_INLINE void copy_box(void* to, const TensorMap& map, int row, int panel, Barrier& barrier,
                        bool once = false) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1, "
      "{0, %2, %3}], [%4], %5;" ::"r"(shared_address(to)),
      "l"(&map), "r"(row), "r"(panel), "r"(shared_address(&barrier)), "l"(once ? kEvictFirst : kEvictNormal)
      : "memory");
}

// Tensor cores.

// Four 8x8 matrices. Lane l gives the address of row l % 8 of matrix l / 8.
SD_INLINE void load_matrices(u32 (&m)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])
               : "r"(shared_address(row))
               : "memory");
}

SD_INLINE void load_matrices_transposed(u32 (&m)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])
               : "r"(shared_address(row))
               : "memory");
}

// The reverse of `load_matrices`. It needs sm_90.
SD_INLINE void store_matrices(void* row, const u32 (&m)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1,%2,%3,%4};" ::"r"(shared_address(row)),
               "r"(m[0]), "r"(m[1]), "r"(m[2]), "r"(m[3])
               : "memory");
}

SD_INLINE u32 transpose_matrix(u32 m) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(m));
  return m;
}

// c[16x8] += a[16x16] b[16x8]. Lane l holds rows l / 4 (c[0], c[1]) and l / 4 + 8 of columns 2 (l % 4) and
// the next.
SD_INLINE void mma(float (&c)[4], const u32 (&a)[4], u32 b0, u32 b1) {
#define SD_MMA(types)                                                                               \
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." types ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, " \
               "{%8,%9}, {%0,%1,%2,%3};"                                                            \
               : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                                     \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (config::kFp16) SD_MMA("f16.f16");
  else SD_MMA("bf16.bf16");
}

// The same for a[16x8] b[8x8].
SD_INLINE void mma_of_eight(float (&c)[4], u32 a0, u32 a1, u32 b) {
#define SD_MMA_OF_EIGHT(types)                                                                           \
  asm volatile("mma.sync.aligned.m16n8k8.row.col.f32." types ".f32 {%0,%1,%2,%3}, {%4,%5}, {%6}, " \
               "{%0,%1,%2,%3};"                                                                          \
               : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                                          \
               : "r"(a0), "r"(a1), "r"(b))
  if constexpr (config::kFp16) SD_MMA_OF_EIGHT("f16.f16");
  else SD_MMA_OF_EIGHT("bf16.bf16");
}

// 16-bit arithmetic, rounded to nearest even. A *pair* is two elements in a word.

template <bool kFp16 = config::kFp16>
SD_INLINE u32 pack_pair(float low, float high) {
  u32 pair;
  if constexpr (kFp16) asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  else asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

SD_INLINE float from_fp16(u16 bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

SD_INLINE u32 fma_pair(u32 a, u32 b, u32 c) {
  if constexpr (config::kFp16) asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  else asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  return a;
}

// Bits.

// The bits of `a` where the mask is set, and else those of `b`.
SD_INLINE u32 pick_bits(u32 a, u32 b, u32 mask) {
  asm("lop3.b32 %0, %0, %1, %2, 0xe4;" : "+r"(a) : "r"(b), "r"(mask));
  return a;
}

// One half of a pair, twice. In this form the arithmetic that uses it needs no instruction for it.
SD_INLINE u32 spread_half(u32 pair, int half) {
  const u16 own = u16(pair >> 16 * half);
  asm("mov.b32 %0, {%1, %1};" : "=r"(pair) : "h"(own));
  return pair;
}

// Bytes 2 half and 2 half + 1 of a word, each extended by its sign to 16 bits.
SD_INLINE u32 widen_bytes(u32 word, int half) {
  asm("prmt.b32 %0, %0, 0, %1;" : "+r"(word) : "r"(half ? 0xb3a2 : 0x9180));
  return word;
}
