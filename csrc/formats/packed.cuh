// The packed format, as a kernel reads it. gemm/projection.cuh says what a format provides.
//
// Eight weights take nine integer operations: a rotation, two masks, two sums and four permutations. The one
// branch is taken for an outlier.
#pragma once

#include <formats/packing.cuh>

struct Packed {
  static constexpr Kind kKind = Kind::kInTiles;
  static constexpr int kPanelBytes = kPackedBytes;
  static constexpr int kK = kInputs, kStride = kTileBytes, kHeadingBytes = kPanelsAt;

  struct Heading;
  template <int kWarps>
  struct Decoder;
};

// What a lane needs of a tile beside its panels. It is loaded a tile ahead.
struct Packed::Heading {
  Vector<u32, 2> bases;
  Vector<u32, kHeld> outliers;

  SD_INLINE Heading(const char* tile, int lane)
      : bases(load<2>(reinterpret_cast<const u32*>(tile) + lane / 4 * 2)),
        outliers(load<kHeld>(outliers_of(tile) + lane * kHeld)) {}
};

// Of one warp, which takes every kWarps-th panel. It holds kHeld of the tile's outliers in each lane, and
// waits for any more.
template <int kWarps>
struct Packed::Decoder {
  static constexpr int kEights = ceil_div(kRows, 8);
  const int warp, lane;
  const u32* listed;  // the lane's share of those that are held
  Heading heading;
  bool has_more;
  Outlier next;

  SD_INLINE Decoder(const Heading& heading, const char* tile, int warp, int lane)
      : warp(warp), lane(lane), listed(outliers_of(tile) + lane * kHeld), heading(heading) {
    keep_own(), find_next();
  }

  // Rows past kRows are whatever follows the panel. They only reach sums that are dropped.
  struct Words {
    Vector<u32, 4> lows[kEights];
    u32 highs[kEights][4];

    // For 16 rows and 16 columns.
    SD_INLINE void fragment(u32 (&w)[4], int row_tile, int word) const {
      SD_UNROLL for (int i = 0; i < 4; ++i) {
        const int eight = 2 * row_tile + i % 2;
        w[i] = eight < kEights
                   ? __byte_perm(lows[eight].at[word], highs[eight][word], i < 2 ? 0x5140 : 0x7362)
                   : 0;
      }
    }
  };

  SD_INLINE void read(Words& words, const char* stage, int panel) {
    SD_UNROLL for (int i = 0; i < kEights; ++i) {
      const auto codes = load<2>(reinterpret_cast<const u32*>(stage + kLowBytes) + (i * 32 + lane) * 2);
      const u32 base = __byte_perm(heading.bases.at[i / 4], 0, i % 4 * 0x1111);
      SD_UNROLL for (int word = 0; word < 4; ++word) words.highs[i][word] =
          codes_of(codes.at[word / 2], word % 2) + base;
    }
    SD_UNROLL for (int i = 0; i < kEights; ++i) words.lows[i] =
        load<4>(reinterpret_cast<const u32*>(stage) + (i * 32 + lane) * 4);
    mend(words, panel);
  }

 private:
  SD_INLINE void mend(Words& words, int panel) {
    SD_NO_UNROLL while (next.panel() == panel) {
      const Outlier outlier = next;
      SD_UNROLL for (u32& held : heading.outliers.at) held = held == outlier.bits ? kNoOutlier : held;
      u32 flips[4];
      SD_UNROLL for (int word = 0; word < 4; ++word) flips[word] =
          outlier.is_in(lane, word) ? outlier.flips() : 0;
      SD_UNROLL for (int i = 0; i < kEights; ++i) {
        // As a shift, it costs no select for each word.
        const u32 mask = u32(int((1u << outlier.eight()) << (31 - i)) >> 31);
        SD_UNROLL for (int word = 0; word < 4; ++word) words.highs[i][word] ^= flips[word] & mask;
      }
      find_next();
    }
  }

  SD_INLINE void keep_own() {
    has_more = !__ballot_sync(~0u, heading.outliers.at[kHeld - 1] == kNoOutlier);
    SD_UNROLL for (u32& held : heading.outliers.at) held =
        Outlier{held}.panel() % kWarps == warp ? held : kNoOutlier;
  }

  SD_INLINE void find_next() {
    SD_NO_UNROLL for (;; keep_own()) {
      u32 least = kNoOutlier;
      SD_UNROLL for (const u32 held : heading.outliers.at) least = held < least ? held : least;
      next.bits = warp_min(least);
      if (next.bits != kNoOutlier || !has_more) return;
      heading.outliers = load<kHeld>(listed += 32 * kHeld);
    }
  }
};
