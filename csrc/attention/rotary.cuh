// The norm and the rotary embedding of a new token's heads. A warp takes one head at a time.
#pragma once

#include <attention/attention.cuh>

constexpr int kHeld = ceil_div(kDim, 32), kTurned = ceil_div(kRotary, 32);  // a lane's elements

SD_INLINE int element_of(int j) { return lesser(j * 32 + threadIdx.x % 32, kDim - 1); }
SD_INLINE bool holds(int j) { return j * 32 + threadIdx.x % 32 < kDim; }
SD_INLINE int partner_of(int i) {
  return i >= kRotary ? i : i < kRotary / 2 ? i + kRotary / 2 : i - kRotary / 2;
}

struct Angles {
  float sine[kTurned], cosine[kTurned];

  SD_INLINE Angles(const Params& p, int row, int position) {
    SD_UNROLL for (int j = 0; j < kTurned; ++j) {
      const int i = element_of(j);
      sine[j] = 0, cosine[j] = 1;
      if (i >= kRotary) continue;
      if constexpr (kGivenAngles) {
        const float* const given = p.cos_sin + row * kRotary + i % (kRotary / 2);
        cosine[j] = given[0], sine[j] = given[kRotary / 2] * (i < kRotary / 2 ? -1.f : 1.f);
        continue;
      }
      // The angle is rounded to FP32 as the host rounds it, then reduced in FP64: sincosf would need local
      // memory.
      const double turns = double(float(position) * p.frequencies[i % (kRotary / 2)]) * 0.15915494309189535;
      sincospif(float(2 * (turns - rint(turns))), &sine[j], &cosine[j]);
      cosine[j] *= p.rotary_scale, sine[j] *= i < kRotary / 2 ? -p.rotary_scale : p.rotary_scale;
    }
  }
};

enum class Role { kQuery, kKey, kValue };

// Element i becomes (x[i] own + x[partner] other) / rms, and both factors are known before the PDL wait.
// A value stays as it is.
struct NewHead {
  float own[kHeld], other[kTurned];
  Element x[kHeld], partners[kTurned];
  bool is_value;

  NewHead() = default;
  SD_INLINE NewHead(const Params& p, const Angles& angles, Role role) : is_value(role == Role::kValue) {
    // A value reads the keys' weights too. Behind a branch, each load would wait for the one before.
    const Element* const weights = role == Role::kQuery ? p.q_norm : p.k_norm;
    const auto weight = [&](int at) { return kNorm ? float(weights[at]) + kNormOffset : 1.f; };
    SD_UNROLL for (int j = 0; j < kHeld; ++j) own[j] = weight(element_of(j));
    SD_UNROLL for (int j = 0; j < kTurned; ++j) {
      own[j] *= angles.cosine[j];
      other[j] = weight(partner_of(element_of(j))) * angles.sine[j];
    }
  }

  SD_INLINE void read(const Element* from) {
    SD_UNROLL for (int j = 0; j < kHeld; ++j) x[j] = from[element_of(j)];
    SD_UNROLL for (int j = 0; j < kTurned; ++j) partners[j] = from[partner_of(element_of(j))];
  }

  // Replaces `x`.
  SD_INLINE void finish(const Params& p) {
    float squares = 0;
    SD_UNROLL for (int j = 0; j < kHeld; ++j) squares += holds(j) ? float(x[j]) * float(x[j]) : 0.f;
    const float scale = kNorm ? rsqrtf(lane_sum(squares) * (1.f / kDim) + p.eps) : 1.f;
    SD_UNROLL for (int j = 0; j < kHeld; ++j) {
      const float turned = float(x[j]) * own[j] + (j < kTurned ? float(partners[j]) * other[j] : 0.f);
      x[j] = Element(is_value ? float(x[j]) : turned * scale);
    }
  }

  SD_INLINE void write(Element* to) const {
    SD_UNROLL for (int j = 0; j < kHeld; ++j)
      if (holds(j)) to[j * 32 + threadIdx.x % 32] = x[j];
  }
};
