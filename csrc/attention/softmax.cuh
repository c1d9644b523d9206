// The running softmax of eight queries in one warp, and the sum of several warps'.
//
// Tokens and head dimensions are the MMA's 16-row operand and the queries its 8 columns, which halves the
// registers of the usual arrangement.
#pragma once

#include <attention/attention.cuh>

constexpr int kPitch = (kDim + 8) * sizeof(Element);  // of a row in shared memory, against bank conflicts
constexpr int kTileBytes = kTile * kPitch, kSteps = kDim / 16;
constexpr float kLowest = -3e38f;  // the peak of a query that has seen nothing; infinity would give NaN
static_assert(kDim % 16 == 0 && kPage % kTile == 0);

// A lane holds queries 2 (lane % 4) and the next. A tile has rows up to `last`, which is then repeated.
struct Softmax {
  const int lane = threadIdx.x % 32;
  u32 weights[2];
  float peak[2] = {kLowest, kLowest}, total[2] = {}, sums[kSteps][4] = {};

  // query(step) gives the MMA's two words, and sees(row of the tile, which of the lane's queries) the mask.
  template <typename Query, typename Sees>
  SD_INLINE void score(const Params& p, const char* keys, int last, Query query, Sees sees) {
    float even[4] = {}, odd[4] = {};
    SD_UNROLL for (int s = 0; s < kSteps; ++s) {
      u32 k[4];
      load_matrices(k, keys + lesser(lane % 16, last) * kPitch + (2 * s + lane / 16) * 16);
      const u32* const words = query(s);
      mma(s % 2 ? odd : even, k, words[0], words[1]);
    }
    const float scale = p.scale * 1.4426950408889634f;
    float w[4];
    SD_UNROLL for (int i = 0; i < 4; ++i)
      w[i] = sees(i / 2 * 8 + lane / 4, i % 2) ? (even[i] + odd[i]) * scale : negative_infinity();
    SD_UNROLL for (int h = 0; h < 2; ++h) {
      const float top = fmaxf(peak[h], lane_max<4, 32>(fmaxf(w[h], w[h + 2]))), shrink = exp2f(peak[h] - top);
      w[h] = exp2f(w[h] - top), w[h + 2] = exp2f(w[h + 2] - top);
      peak[h] = top, total[h] = total[h] * shrink + w[h] + w[h + 2];
      SD_UNROLL for (int s = 0; s < kSteps; ++s) sums[s][h] *= shrink, sums[s][h + 2] *= shrink;
    }
    weights[0] = transpose_matrix(pack_pair(w[0], w[1]));
    weights[1] = transpose_matrix(pack_pair(w[2], w[3]));
  }

  SD_INLINE void gather(const char* values, int last) {
    SD_UNROLL for (int s = 0; s < kSteps; ++s) {
      u32 v[4];
      load_matrices_transposed(
          v, values + lesser(lane / 16 * 8 + lane % 8, last) * kPitch + (2 * s + lane / 8 % 2) * 16);
      mma(sums[s], v, weights[0], weights[1]);
    }
  }

  // For each of the first `count` queries: the sums, the peak and the total.
  SD_INLINE void write(float* queries, int count) const {
    SD_UNROLL for (int h = 0; h < 2; ++h) {
      const float all = lane_sum<4, 32>(total[h]);
      if (lane % 4 * 2 + h >= count) continue;
      float* to = queries + (lane % 4 * 2 + h) * kPartialPitch;
      SD_UNROLL for (int s = 0; s < kSteps; ++s)
        to[s * 16 + lane / 4] = sums[s][h], to[s * 16 + 8 + lane / 4] = sums[s][h + 2];
      if (lane < 4) to[kDim] = peak[h], to[kDim + 1] = all;
    }
  }
};

// Four outputs of a query, from what kParts warps have written, `pitch` floats apart.
template <int kParts>
struct Joined {
  Vector<float, 4> sum = {};
  float peak = kLowest, total = 0;

  SD_INLINE Joined(const float* first, int pitch, int column) {
    SD_UNROLL for (int i = 0; i < kParts; ++i) peak = fmaxf(peak, first[i * pitch + kDim]);
    SD_UNROLL for (int i = 0; i < kParts; ++i) {
      const float* const own = first + i * pitch;
      const float weight = exp2f(own[kDim] - peak);
      const auto part = load<4>(own + column);
      total += weight * own[kDim + 1];
      SD_UNROLL for (int j = 0; j < 4; ++j) sum.at[j] += weight * part.at[j];
    }
    SD_UNROLL for (int j = 0; j < 4; ++j) sum.at[j] = total == 0 ? 0.f : __fdividef(sum.at[j], total);
  }

  SD_INLINE void write_partial(float* to, int column) const {
    store(to + column, sum);
    if (column == 0) to[kDim] = peak + log2f(total);
  }
};
