// skinny.cu on packed weights, which become BF16 again in registers. With the same rows and warps, both give
// the same bits.
//
// A warp has little time for each panel, and few other warps hide its waits. So K is a constant, the requests
// run on pointers that only move on, and the one branch in a step is taken for an outlier.
//
// Before the PDL wait: the rings are filled with weights, and the first tile's bases and outliers are loaded.
#include <gemm/accumulator.cuh>
#include <gemm/panels.cuh>
#include <formats/unpacking.cuh>

// Weights that the next projection's blocks will ask for once they have spent their rings. Between this
// kernel's last request and that one's first, the memory would stand idle.
struct Upcoming {
  const char* start;
  int stride, blocks, warp_bytes;

  SD_INLINE void prefetch(int warp, int lane) const {
    if (lane == 0 && int(blockIdx.x) < blocks)
      prefetch_to_l2(start + i64(blockIdx.x) * stride + warp * warp_bytes, warp_bytes);
  }
};

struct Params {
  Operands operands;
  const char* tiles;
  Upcoming upcoming;
};

constexpr int kRowTiles = ceil_div(kRows, 16), kInputRows = kTokens + kNorm;
constexpr int kStageBytes = kPackedBytes + kInputRows * kRowBytes, kRingBytes = kStages * kStageBytes;
static_assert(kThreads == kWarps * 32 &&
              kSharedBytes == kWarps * (kRingBytes + kPlaneFloats * sizeof(float)));

// In a stage, the tokens and the norm's weight follow the packed rows as they would follow rows of BF16.
SD_INLINE Panel inputs_of(char* stage) { return {stage + kPackedBytes - kRows * kRowBytes}; }

// One warp's requests. `step` is that of the next weights, within their tile.
struct Requests {
  static constexpr int kCopies = ceil_div(kInputRows, 4);
  const int lane, steps, first_column, to_next_tile;
  const char* weights;
  const bf16* inputs[kCopies];
  int step = 0;

  SD_INLINE Requests(const Params& params, int warp, int lane, int steps)
      : lane(lane),
        steps(steps),
        first_column(warp * kPanelK + lane % 8 * 8),
        to_next_tile(gridDim.x * kTileBytes - (steps - 1) * kWarps * kPackedBytes),
        weights(params.tiles + i64(blockIdx.x) * kTileBytes + kPanelsAt + warp * kPackedBytes + lane * 16) {
    const Operands& p = params.operands;
    SD_UNROLL for (int i = 0; i < kCopies; ++i) inputs[i] =
        4 * i + lane / 8 < kTokens ? p.x + (4 * i + lane / 8) * p.x_stride : p.norm;
  }

  SD_INLINE void ask_for_weights(char* stage, bool wanted) {
    SD_UNROLL for (int at = 0; at < kPackedBytes; at += 512)
        copy_async_if(wanted & (at + 512 <= kPackedBytes || lane * 16 < kPackedBytes - at),
                      stage + lane * 16 + at, weights + at);
    weights += u32(step + 1 == steps ? to_next_tile : kWarps * kPackedBytes);
    step = step + 1 == steps ? 0 : step + 1;
  }

  // Columns past k become zeros.
  SD_INLINE void ask_for_inputs(char* stage, bool wanted, int of_step) const {
    const int column = of_step * kWarps * kPanelK + first_column;
    const bool valid = kInputs % kPanelK == 0 || column < kInputs;
    SD_UNROLL for (int i = 0; i < kCopies; ++i) {
      const int row = 4 * i + lane / 8;
      char* const to = inputs_of(stage).tokens(0, row, lane % 8);
      copy_async_if(wanted & (4 * i + 4 <= kInputRows || row < kInputRows), to,
                    inputs[i] + (valid ? column : 0), valid);
    }
  }
};

extern "C" __global__ void __launch_bounds__(kThreads, 2) sd_packed(const __grid_constant__ Params params) {
  const Operands& p = params.operands;
  release_if_chained(p);
  // The shuffle tells the compiler that it is uniform.
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0), lane = threadIdx.x % 32;
  const int tiles = ceil_div(p.n, kColumns),
            steps = kPanels % kWarps ? ceil_div(kPanels - warp, kWarps) : kPanels / kWarps;
  const auto start_of = [&](int tile) { return params.tiles + i64(lesser(tile, tiles - 1)) * kTileBytes; };
  char* const ring = pinned(shared_memory() + warp * kRingBytes);
  float* const planes = reinterpret_cast<float*>(shared_memory() + kWarps * kRingBytes);

  Requests requests(params, warp, lane, steps);
  Heading heading(start_of(blockIdx.x), lane);
  int left = ceil_div(tiles - int(blockIdx.x), gridDim.x) * steps;  // panels
  SD_NO_UNROLL for (int stage = 0; stage < kStages; ++stage)
      requests.ask_for_weights(ring + stage * kStageBytes, stage < left);
  wait_then_release(p);
  SD_UNROLL for (int stage = 0, step = 0; stage < kStages; ++stage, step = step + 1 == steps ? 0 : step + 1) {
    requests.ask_for_inputs(ring + stage * kStageBytes, stage < left, step);
    commit_copies();
  }

  if (int(blockIdx.x) >= tiles) params.upcoming.prefetch(warp, lane);

  int stage_at = 0;
  for (int tile = blockIdx.x; tile < tiles; tile += gridDim.x) {
    const Epilogue<kThreads> epilogue(p, tile * kColumns, p.n, threadIdx.x);
    Accumulator<kRowTiles, 1> accumulator(0, lane);
    Unpacker unpacker(heading, start_of(tile), warp, lane);
    heading = Heading(start_of(tile + gridDim.x < tiles ? tile + gridDim.x : tile), lane);
    SD_NO_UNROLL for (int panel = warp; panel < kPanels; panel += kWarps, --left) {
      char* const stage = ring + stage_at;
      wait_for_copies<kStages - 1>();
      __syncwarp();
      u32 x[2][kTokenTiles][4], scale[4];
      SD_UNROLL for (int half = 0; half < 2; ++half) {
        if (kNorm) load_matrices(scale, inputs_of(stage).norm(4 * half + lane / 8));
        SD_UNROLL for (int t = 0; t < kTokenTiles; ++t)
            accumulator.take_tokens(x[half][t], inputs_of(stage), t, 4 * half, scale);
      }
      auto words = unpacker.read(stage);
      unpacker.mend(words, panel);
      __syncwarp();
      requests.ask_for_inputs(stage, left > kStages, requests.step);
      requests.ask_for_weights(stage, left > kStages);
      commit_copies();
      stage_at = stage_at + kStageBytes == kRingBytes ? 0 : stage_at + kStageBytes;
      SD_UNROLL for (int word = 0; word < 4; ++word) {
        SD_UNROLL for (int r = 0; r < kRowTiles; ++r) {
          u32 w[4];
          words.fragment(w, r, word);
          SD_UNROLL for (int t = 0; t < kTokenTiles; ++t)
            mma(accumulator.sums[r][t], w, x[word / 2][t][word % 2 * 2], x[word / 2][t][word % 2 * 2 + 1]);
        }
      }
    }
    if (tile + gridDim.x >= tiles) params.upcoming.prefetch(warp, lane);
    if (tile != blockIdx.x) __syncthreads();  // the previous tile's planes have been read
    accumulator.write(planes + warp * kPlaneFloats);
    __syncthreads();
    epilogue.finish<kWarps>(p, [&](int i) { return planes + i * kPlaneFloats; });
  }
}
