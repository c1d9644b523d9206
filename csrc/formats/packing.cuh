// Packed weights: BF16 in 12 bits, with nothing lost. pack.cu writes them and packed.cuh reads them.
//
// A weight keeps its low byte. Its high byte is the sign and seven bits of exponent, which become the sign
// and three bits above its row's *base*: a window of 16 exponents. An *outlier* lies outside the window, and
// is listed with the bits to flip.
//
// Tiles lie one after another, each in the order in which it is read:
//
//   128 bytes        the base of row r, at byte r % 8 * 8 + r / 8
//   kCapacity u32    the outliers, ascending, then at least one kNoOutlier
//   each panel       kRows x 64 low bytes, then kRows x 32 bytes of codes
//
// Four lanes share a row of a panel, as in the MMA. Each has four *words* of four weights, one for every 16
// columns: byte b of word w of lane t is column 16 w + b / 2 * 8 + 2 t + b % 2. Columns past k are low bytes
// and codes of zero.
#pragma once

#include <gemm/projection.cuh>

constexpr int kBasesBytes = 128, kLowBytes = kRows * kPanelK, kPackedBytes = kLowBytes * 3 / 2;
constexpr int kPanels = ceil_div(kInputs, kPanelK), kPanelsAt = kBasesBytes + kCapacity * sizeof(u32);
constexpr u32 kCodeMask = 0x87878787, kNoOutlier = ~0u;
static_assert(kRows <= 64 && kRows % 4 == 0 && kCapacity % 128 == 0 &&
              kTileBytes == kPanelsAt + kPanels * kPackedBytes);

SD_INLINE const u32* outliers_of(const char* tile) {
  return reinterpret_cast<const u32*>(tile + kBasesBytes);
}

// The codes of two words share 32 bits. Rotated by four, the second's fall between the first's.
SD_INLINE u32 join_codes(u32 first, u32 second) { return first | second >> 4 | second << 28; }
SD_INLINE u32 codes_of(u32 joined, int word) {
  return (word ? joined << 4 | joined >> 28 : joined) & kCodeMask;
}

struct Outlier {
  u32 bits;

  static SD_INLINE Outlier at(int panel, int row, int t, int word, int byte, u32 flip) {
    return {u32(panel) << 20 | row / 8 << 17 | word << 15 | (row % 8 * 4 + t) << 10 | byte << 8 | flip};
  }
  SD_INLINE u32 panel() const { return bits >> 20; }
  SD_INLINE int eight() const { return bits >> 17 & 7; }
  SD_INLINE bool is_in(int lane, int word) const { return ((bits ^ lane << 10) & 0x1fc00) == word << 15; }
  SD_INLINE u32 flips() const { return (bits & 0xff) << (bits >> 5 & 24); }
};
