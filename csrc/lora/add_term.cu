// Adds LoRA's expansion to what stock GEMMs have written, for any number of tokens.
//
// A block owns 16 kTiles tokens of one part's outputs, and each of its warps 16 of those outputs.
//
// Before the PDL wait: nothing. Each part's outputs move kWidth at a time.
#include <lora/expansion.cuh>

struct Params {
  LowRank low_rank;
  Element* out[kMaxParts];
  i64 out_stride[kMaxParts];
  int outputs[kMaxParts];
  int tokens;
};

extern "C" __global__ void __launch_bounds__(kThreads) sd_add_term(const __grid_constant__ Params p) {
  wait_for_producer();
  const int part = blockIdx.z, lane = threadIdx.x % 32, outputs = p.outputs[part];
  const int first = (blockIdx.x * kThreads + threadIdx.x) / 32 * 16, first_token = blockIdx.y * 16 * kTiles;
  if (first >= outputs || !p.low_rank.rank[part]) return;

  Vector<Element, kWidth> old[kTiles][2][4 / kWidth];
  const auto for_each_output = [&](auto visit) {
    SD_UNROLL for (int t = 0; t < 2 * kTiles; ++t) {
      SD_UNROLL for (int i = 0; i < 4; i += kWidth) {
        const int token = first_token + 8 * t + lane / 4, column = first + lane % 4 * 4 + i;
        if (token < p.tokens && column < outputs)
          visit(t / 2, t % 2, i, old[t / 2][t % 2][i / kWidth], p.out[part] + token * p.out_stride[part] + column);
      }
    }
  };
  for_each_output([](int, int, int, auto& own, Element* at) { own = load<kWidth>(at); });
  const auto row_of = [&](int output) { return RowOfB{part, lesser(first + output, outputs - 1)}; };
  Expansion<4> sums[kTiles];
  _Pragma("unroll 2") for (int rank = 0; rank < kRank; rank += 16)
    SD_UNROLL for (int t = 0; t < kTiles; ++t)
        sums[t].add<1>(p.low_rank, rank, first_token + 16 * t, p.tokens, part, row_of);
  for_each_output([&](int t, int eight, int i, auto& own, Element* at) {
    SD_UNROLL for (int j = 0; j < kWidth; ++j) own.at[j] = Element(float(own.at[j]) + sums[t].at(eight, i + j));
    store(at, own);
  });
}
