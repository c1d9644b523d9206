// For kernels that take every layer in one launch.
#pragma once

#include <common/common.cuh>

// One layer's: a row of `pools_of` in kernels/gdn_verify.py.
struct Pools {
  float* state;
  Element* history;
};
