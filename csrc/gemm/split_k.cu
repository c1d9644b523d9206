// The split-K projection, for up to 64 tokens, on weights of a format in rows.
//
// A cluster of kSplits blocks owns one tile, and each block a stretch of its K. Inside a block, kSlices
// groups of warps take the panels in turn, and the warps of a group divide the rows and share the tokens.
// Tall tiles are what keeps the re-reading of many tokens small; the split is what still fills the GPU. The
// planes are added through distributed shared memory, so there is no scratch and no atomic.
//
// Before the PDL wait: the ring is filled with weights.
#include <gemm/accumulator.cuh>
#include <gemm/panels.cuh>

using Params = Operands;

constexpr int kTeam = kThreads / kSlices, kRowWarps = kTeam / 32;
constexpr int kPanelBytes = Panels<Weights>::kBytes, kStageBytes = kSlices * kPanelBytes;
static_assert(kStages >= 2 && kRows % (16 * kRowWarps) == 0);
static_assert(kSharedBytes >= kStages * kStageBytes &&
              kSharedBytes >= kSlices * kPlaneFloats * sizeof(float));

constexpr int kBlocksPerSm = Weights::kKind == Kind::kQuantized && kTokens > 16 ? 1 : 2;  // for registers

extern "C" __global__ void __launch_bounds__(kThreads, kBlocksPerSm)
    sd_split_k(const __grid_constant__ Params p) {
  release_if_chained(p);
  const int tile = blockIdx.x / kSplits, rank = blockIdx.x % kSplits;
  const int slice = threadIdx.x / kTeam, thread = threadIdx.x % kTeam;
  const int all_steps = ceil_div(p.k, Panels<Weights>::kK * kSlices);
  const int first = all_steps * rank / kSplits, steps = all_steps * (rank + 1) / kSplits - first;
  char* const ring = Panels<Weights>::place(shared_memory() + slice * kPanelBytes);
  const auto panel = [&](int stage) { return ring + stage * kStageBytes; };
  const auto index = [&](int step) { return (first + step) * kSlices + slice; };

  Panels<Weights>::Loader<kTeam> loader(thread);
  loader.seek(p, tile);
  SD_NO_UNROLL for (int step = 0; step < lesser(kStages, steps); ++step)
      loader.request_weights(p, panel(step), index(step));
  const Weighting weighting(p);
  wait_then_release(p);
  SD_NO_UNROLL for (int step = 0; step < kStages; ++step) {
    if (step < steps) loader.request_tokens(p, panel(step), index(step));
    commit_copies();
  }

  const Span span = Panels<Weights>::span(p, tile);
  const Epilogue<kThreads * kSplits, Term> epilogue(p, span, rank * kThreads + threadIdx.x);
  Accumulator<kRows / (16 * kRowWarps), kRowWarps> accumulator(thread / 32, thread % 32, weighting);
  SD_NO_UNROLL for (int step = 0, stage = 0, spent = 0; step < steps; ++step) {
    wait_for_copies<kStages - 2>();
    __syncthreads();  // this stage has landed, and the one before is spent
    if (step > 0) {
      if (const int ahead = step - 1 + kStages; ahead < steps) {
        loader.request_weights(p, panel(spent), index(ahead));
        loader.request_tokens(p, panel(spent), index(ahead));
      }
      commit_copies();
    }
    Panels<Weights>::add(accumulator, panel(stage), index(step), span.plain);
    spent = stage, stage = stage + 1 == kStages ? 0 : stage + 1;
  }

  __syncthreads();  // the planes take the ring's place
  float* const planes = reinterpret_cast<float*>(shared_memory());
  accumulator.write(planes + slice * kPlaneFloats);
  epilogue.finish_in_cluster<kSplits, kSlices>(p, planes, [] { __syncthreads(); });
  if (kSplits > 1) cluster_arrive(), cluster_wait();  // no block leaves while its planes may be read
}
