// SiLU(gate) * up for every pair of a token and one of its experts. Only the chosen experts are read.
//
// The groups' tiles form one list, and block b owns tiles b, b + gridDim.x, ... over the whole of K.
//
// Before the PDL wait: the shared expert's weights. The release comes only after the wait, so that
// experts_down.cu finds the router's logits finished from its start, and after the ring is filled, so that
// its requests come second.
#include <moe/experts.cuh>

constexpr int kTiles = ceil_div(kInner, kColumns),
              kTilesOfShared = ceil_div(kHasShared ? kSharedInner : 1, kColumns);
constexpr int kSharedTiles = kSharedGroups * kTilesOfShared;
constexpr int kRun = kUpFirst ? kUpFirst : kInner;  // rows of gate, or of up, that lie together
static_assert(kRun == kInner || kRun % kColumns == 0);

extern "C" __global__ void __launch_bounds__(kThreads, 2) sd_experts_up(const __grid_constant__ Params p) {
  auto& scratch = Scratch<kPlaneFloats>::get();
  Choices& choices = scratch.choices;
  const auto own_among = [](int tiles) { return ceil_div(tiles - int(blockIdx.x), gridDim.x); };
  const auto tile_of = [&](int own) -> Tile {
    const u32 index = blockIdx.x + own * gridDim.x, routed = index - kSharedTiles;
    if (int(index) < kSharedTiles)
      return {{{p.shared_gate}, {p.shared_up}},
              int(index % kTilesOfShared) * kColumns, kSharedInner, kHidden, int(index / kTilesOfShared)};
    const int group = kSharedGroups + routed / kTiles;
    const int first = routed % kTiles * kColumns;
    const int start = choices.expert[group] * 2 * kInner + (kRun < kInner ? first / kRun * kRun : 0);
    return {{{p.gate_up, start + kUpFirst}, {p.gate_up, start + kRun - kUpFirst}},
            first, kInner, kHidden, group};
  };
  const auto input_of = [&](int pair) { return p.normed + choices.token[pair] * kHidden; };

  Ring<decltype(tile_of), decltype(input_of)> ring(tile_of, input_of, choices);
  ring.fill(own_among(kSharedTiles));
  wait_for_producer();
  choices.make(p.logits, p.slots);
  ring.start(own_among(kSharedTiles + (choices.groups - kSharedGroups) * kTiles));
  release_dependents();

  SD_NO_UNROLL for (int own = 0; own < ring.tiles; ++own) {
    const Tile tile = tile_of(own);
    Product product = ring.multiply(tile);
    if (own > 0) __syncthreads();  // the previous tile's planes have been read
    product.write(scratch.planes[ring.warp]);
    __syncthreads();
    for (int i = threadIdx.x; i < choices.count(tile.group) * kColumns; i += kThreads) {
      const int row = i / kColumns, at = row * kPlanePitch + i % kColumns,
                column = tile.first_row + i % kColumns;
      const Element value(silu(scratch.total(at)) * scratch.total(at + kColumns));
      if (column < tile.rows)
        p.activated[(choices.first[tile.group] + row) * kActivatedPitch + column] = value;
    }
  }
}
