// What the attention kernels of decode and verify steps share.
//
// A sequence's tokens come in tiles of 16, from the first that is seen. The splits take kRun tiles each, in
// turn, so a short context leaves the later splits idle and one graph serves every length. In a decode step
// the new token has a tile to itself. In a verify step a sequence has kWidth neighbouring rows.
//
// With kByLength, host_rows.cu has dealt the blocks out among the sequences, and kSplits is the most for one.
#pragma once

#include <common/common.cuh>

struct Params {
  const Element *q, *k, *v;  // when kGated, each head of q is followed by its gate
  const Element *q_norm, *k_norm;
  const float* frequencies;
  const float* cos_sin;  // [rows, kRotary], in the place of the frequencies if kGivenAngles
  const int *slots, *positions, *table;
  const int *shares, *splits;  // if kByLength: `Shares` of operands.py
  Element *keys, *values;  // [pages, kv_heads, kPage, kDim], by kPagePitch, kHeadPitch and kTokenPitch
  Element* queries;        // of a verify step, after norm and rotary: [rows, heads, kDim]
  // [rows, heads, kSplits, kPartialPitch]: a split's normalized output, then its log2 of the softmax sum.
  float* partial;
  Element* out;
  i64 q_stride, k_stride, v_stride, table_stride;
  int kv_heads;
  float eps, scale, rotary_scale;
};

constexpr int kTile = 16, kPartialPitch = kDim + 4, kQueryPitch = kGated ? 2 * kDim : kDim;
constexpr bool kHides = kWindow || kFirstSeen;  // some old tokens

static_assert(kWindow != 1, "the first tile must hold a token that is seen");

SD_INLINE int first_seen(int position) {
  return kWindow && position - kWindow >= kFirstSeen ? position - kWindow + 1 : kFirstSeen;
}

SD_INLINE int old_tiles(int position) {
  const int seen = first_seen(position);
  return kHides && seen >= position ? 0 : ceil_div(position, kTile) - seen / kTile;
}

// `position` is that of the sequence's first row.
SD_INLINE int all_tiles(int position) {
  if (kWidth == 1) return old_tiles(position) + 1;
  return ceil_div(position + kWidth, kTile) - first_seen(position) / kTile;
}

SD_INLINE int busy_splits(int position, int splits) {
  return lesser(splits, ceil_div(all_tiles(position), kRun));
}

// A block's part of the work. `heads` counts the blocks that take the same tokens.
struct Share {
  int sequence = blockIdx.z, split = blockIdx.x, splits = kSplits, heads = blockIdx.y;

  SD_INLINE explicit Share(const Params& p) {
    if constexpr (kByLength) {
      const auto own = load<4>(p.shares + 4 * blockIdx.y);
      sequence = own.at[0], split = own.at[1], splits = own.at[2], heads = blockIdx.x;
    }
  }

  // Such a block leaves at once. The first is never spare, and waits for the producer in its place.
  SD_INLINE bool is_spare() const { return kByLength && sequence < 0; }
};

SD_INLINE int page_of(const Params& p, int slot, int token) {
  return p.table[slot * p.table_stride + token / kPage];
}

SD_INLINE i64 offset_of(const Params& p, int page, int kv_head, int token) {
  return i64(page) * kPagePitch + kv_head * kHeadPitch + token % kPage * kTokenPitch;
}

// Of a tile's chunk of eight elements, from the tile's start.
SD_INLINE int chunk_offset(int chunk) { return chunk * 8 + chunk / (kDim / 8) * (kTokenPitch - kDim); }

SD_INLINE float* partial_of(const Params& p, int row, int head, int split) {
  return p.partial + ((i64(row) * p.kv_heads * kGroup + head) * kSplits + split) * kPartialPitch;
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

  SD_INLINE void clear() const { store(to, Vector<Element, 4>{}); }
};
