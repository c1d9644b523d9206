// Warpgroup MMA, which only sm_90a has.
//
// CUTLASS wraps the same few instructions, but its package needs one release of CCCL and brings cuda-python,
// so it cannot be a dependency beside every torch.
#pragma once

#include <common/ptx.cuh>

// The instruction names each of a thread's N / 2 sums, in its text and among its operands.
#define SD_NAMES_8 "%0,%1,%2,%3"
#define SD_NAMES_16 SD_NAMES_8 ",%4,%5,%6,%7"
#define SD_NAMES_32 SD_NAMES_16 ",%8,%9,%10,%11,%12,%13,%14,%15"
#define SD_NAMES_64 SD_NAMES_32 ",%16,%17,%18,%19" SD_TENS(2) ",%30,%31"
#define SD_NAMES_96 SD_NAMES_64 ",%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47"
#define SD_NAMES_128 SD_NAMES_96 ",%48,%49" SD_TENS(5) ",%60,%61,%62,%63"
#define SD_NAMES_192 SD_NAMES_128 ",%64,%65,%66,%67,%68,%69" SD_TENS(7) SD_TENS(8) ",%90,%91,%92,%93,%94,%95"
#define SD_NAMES_256 \
  SD_NAMES_192 ",%96,%97,%98,%99" SD_TENS(10) SD_TENS(11) ",%120,%121,%122,%123,%124,%125,%126,%127"
#define SD_TENS(t) \
  ",%" #t "0,%" #t "1,%" #t "2,%" #t "3,%" #t "4,%" #t "5,%" #t "6,%" #t "7,%" #t "8,%" #t "9"

#define SD_SUMS_8(d) "+f"((d)[0]), "+f"((d)[1]), "+f"((d)[2]), "+f"((d)[3])
#define SD_SUMS_16(d) SD_SUMS_8(d), SD_SUMS_8(d + 4)
#define SD_SUMS_32(d) SD_SUMS_16(d), SD_SUMS_16(d + 8)
#define SD_SUMS_64(d) SD_SUMS_32(d), SD_SUMS_32(d + 16)
#define SD_SUMS_96(d) SD_SUMS_64(d), SD_SUMS_32(d + 32)
#define SD_SUMS_128(d) SD_SUMS_64(d), SD_SUMS_64(d + 32)
#define SD_SUMS_192(d) SD_SUMS_128(d), SD_SUMS_64(d + 64)
#define SD_SUMS_256(d) SD_SUMS_128(d), SD_SUMS_128(d + 64)

// The last three immediates: neither operand is negated, and b's rows run along K.
#define SD_WGMMA_OF(N, types, inputs, flag)                                                    \
  asm volatile("{.reg .pred adds; setp.ne.u32 adds, " flag ", 0; "                             \
               "wgmma.mma_async.sync.aligned.m64n" #N "k16.f32." types " {" SD_NAMES_##N "}, " \
               inputs ", adds, 1, 1, 0;}"                                                      \
               : SD_SUMS_##N(sums)                                                             \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(int(adds)))
#define SD_WGMMA(N, inputs, flag)                                                  \
  if constexpr (kN == N && config::kFp16) SD_WGMMA_OF(N, "f16.f16", inputs, flag); \
  else if constexpr (kN == N) SD_WGMMA_OF(N, "bf16.bf16", inputs, flag)

// Covers kColumns with the widest instructions.
template <int kColumns>
SD_INLINE void issue_wgmma(float* sums, const u32 (&a)[4], u64 b, bool adds) {
  constexpr int kUnit = kColumns >= 128 ? 64 : kColumns >= 32 ? 32 : kColumns >= 16 ? 16 : 8;
  constexpr int kN = kColumns / kUnit * kUnit;
  static_assert(8 <= kN && kN <= 256);
  SD_WGMMA(8, "{%4,%5,%6,%7}, %8", "%9");
  SD_WGMMA(16, "{%8,%9,%10,%11}, %12", "%13");
  SD_WGMMA(32, "{%16,%17,%18,%19}, %20", "%21");
  SD_WGMMA(64, "{%32,%33,%34,%35}, %36", "%37");
  SD_WGMMA(96, "{%48,%49,%50,%51}, %52", "%53");
  SD_WGMMA(128, "{%64,%65,%66,%67}, %68", "%69");
  SD_WGMMA(192, "{%96,%97,%98,%99}, %100", "%101");
  SD_WGMMA(256, "{%128,%129,%130,%131}, %132", "%133");
  if constexpr (kN < kColumns) issue_wgmma<kColumns - kN>(sums + kN / 2, a, b + kN * 128 / 16, adds);
}

// The compiler does not know that wgmma runs on. This keeps a register's other uses on their side of it.
SD_INLINE void hold(u32& value) { asm volatile("" : "+r"(value)::"memory"); }
SD_INLINE void hold(float& value) { asm volatile("" : "+f"(value)::"memory"); }

// Starts sums[64 x kN] += a[64 x 16 kCount] b[kN x 16 kCount]^T, or = unless it `adds`. `a` is a warp's MMA
// fragments. `b` is swizzled rows of 128 bytes from a multiple of 1024 on, plus the first column's offset.
template <int kN, int kCount>
SD_INLINE void start_wgmma(float (&sums)[kN / 2], u32 (&a)[kCount][4], const void* b, bool adds = true) {
  // In units of 16 bytes: the start, the step along K and the step to the next eight rows. Then the 128-byte
  // swizzle.
  const u64 descriptor =
      shared_address(b) / 16 % (1 << 14) | u64(1) << 16 | u64(1024 / 16) << 32 | u64(1) << 62;
  SD_UNROLL for (auto& fragment : a)
    SD_UNROLL for (u32& pair : fragment) hold(pair);
  SD_UNROLL for (float& sum : sums) hold(sum);
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
  SD_UNROLL for (int i = 0; i < kCount; ++i) issue_wgmma<kN>(sums, a[i], descriptor + 2 * i, adds || i > 0);
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

template <int kCount>
SD_INLINE void finish_wgmma(float (&sums)[kCount]) {
  asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
  SD_UNROLL for (float& sum : sums) hold(sum);
}
