// What decode attention and its merge share.
//
// A sequence at `position` has that many old tokens, in tiles of 16, and then one more tile that holds the
// new token alone. Tile i belongs to warp i % kWarps of split i / kWarps % kSplits, so a short context leaves
// the later splits idle and one graph serves every length. With kWindow, the tiles that lie wholly before the
// window do not count.
//
// In a verify step a sequence has kWidth rows. Each is on its own, and its last tile holds the new tokens up
// to its own.
#pragma once

#include <common/common.cuh>

struct Params {
  const Element *q, *k, *v;  // when kGated, each head of q is followed by its gate
  const Element *q_norm, *k_norm;
  const float* frequencies;
  const int *slots, *positions, *table;
  Element *keys, *values;  // [pages, kv_heads, kPage, kDim]
  // [rows, heads, kSplits, kPartialPitch]: a split's normalized output, then its log2 of the softmax sum.
  float* partial;
  Element* out;
  i64 q_stride, k_stride, v_stride, table_stride;
  int kv_heads;
  float eps, scale, rotary_scale;
};

constexpr int kTile = 16, kPartialPitch = kDim + 4, kQueryPitch = kGated ? 2 * kDim : kDim;

static_assert(kWindow != 1, "the first tile must hold a token that is seen");

SD_INLINE int first_seen(int position) { return kWindow && position >= kWindow ? position - kWindow + 1 : 0; }
SD_INLINE int old_tokens(int row, int position) { return position - row % kWidth; }
SD_INLINE int old_tiles(int row, int position) {
  const int old = old_tokens(row, position);
  return kWindow && first_seen(position) >= old ? 0 : ceil_div(old, kTile) - first_seen(position) / kTile;
}
SD_INLINE int busy_splits(int row, int position) {
  return lesser(kSplits, ceil_div(old_tiles(row, position) + 1, kWarps));
}

// Four neighbouring outputs of a head. Their gate is fetched on construction, ahead of its use.
struct HeadOutput {
  Element* to;
  Vector<Element, 4> gate;

  HeadOutput() = default;
  SD_INLINE HeadOutput(const Params& p, int row, int head, int column)
      : to(p.out + (i64(row) * p.kv_heads * kGroup + head) * kDim + column) {
    if (kGated) gate = load<4>(p.q + row * p.q_stride + head * kQueryPitch + kDim + column);
  }

  SD_INLINE void write(const Vector<float, 4>& value) const {
    Vector<Element, 4> result;
    SD_UNROLL for (int j = 0; j < 4; ++j) result.at[j] =
        Element(kGated ? value.at[j] * sigmoid(float(gate.at[j])) : value.at[j]);
    store(to, result);
  }
};
