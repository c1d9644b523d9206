// E4M3 in the activations' type, by moving its bits. Subnormals stay exact; its two NaNs become +-480.
#pragma once

#include <common/common.cuh>

// Bytes 2 half and 2 half + 1 of a word, as a pair.
SD_INLINE u32 from_e4m3(u32 word, int half) {
  const u32 wide = widen_bytes(word, half), bits = kFp16 ? wide << 7 & 0xbf80bf80 : wide << 4 & 0x87f087f0;
  return multiply_pair(bits, power_pair(kFp16 ? 8 : 120));  // the difference of the exponents' biases
}
