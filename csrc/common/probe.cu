// The least that shows that NVRTC, the driver and the GPU work together: one thread writes one number.
//
// It is launched without PDL. It includes nothing, since each process compiles it anew.
struct Params {
  int* out;
  int value;
};

extern "C" __global__ void sd_probe(const __grid_constant__ Params p) { *p.out = p.value; }
