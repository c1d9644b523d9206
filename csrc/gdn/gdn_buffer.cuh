// Updates to a GDN state that have not been written to it yet. Each is S = decay S + k delta^T, and a key
// head of a slot holds those of its kGroup value heads.
#pragma once

#include <common/common.cuh>

struct alignas(16) Update {
  float k[kKeyDim], delta[kGroup * kValueDim], decay[8];
};
static_assert(kGroup <= 8);

// Wherever an update is applied, it is with these two roundings. So buffering it changes no bit.
SD_INLINE void apply_update(Vector<float, 4>& state, float decay, const Vector<float, 4>& k, float delta) {
  SD_UNROLL for (int j = 0; j < 4; ++j) state.at[j] = fmaf(decay, state.at[j], k.at[j] * delta);
}
