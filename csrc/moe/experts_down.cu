// out = residual + the sum over each token's experts of weight * down(activated).
//
// A block owns kRows outputs of every token, and takes that tile of one group after another. Each warp adds
// into a plane of its own, in the order of the experts, so a token's result depends neither on timing nor on
// the other tokens. Where a tile has too few panels to occupy the warps, several teams take an expert each.
//
// Before the PDL wait: slots, the router's logits and the chosen experts' weights. So this kernel must
// directly follow experts_up.cu, which releases it only once the router has ended.
#include <moe/experts.cuh>

constexpr int kPitch = kRows + 1, kRounds = ceil_div(kBatch * kRows, kThreads);

extern "C" __global__ void __launch_bounds__(kThreads, 2) sd_experts_down(const __grid_constant__ Params p) {
  release_dependents();
  const int first_row = blockIdx.x * kRows;
  if (first_row >= kHidden) return wait_for_producer();
  auto& scratch = Scratch<kBatch * kPitch>::get();
  Choices& choices = scratch.choices;
  const int team = kTeams > 1 ? threadIdx.x / 32 / kSlices : 0;
  const auto tile_of = [&](int own) -> Tile {
    const int group = choices.group_of(team, own);
    if (group < kSharedGroups) return {{{p.shared_down}}, first_row, kHidden, kSharedInner, group};
    return {{{p.down, choices.expert[group] * kHidden}}, first_row, kHidden, kInner, group};
  };
  const auto input_of = [&](int pair) { return p.activated + pair * kActivatedPitch; };
  const auto for_each_output = [&](auto visit) {
    SD_UNROLL for (int round = 0; round < kRounds; ++round) {
      const int i = round * kThreads + threadIdx.x, token = i / kRows, row = i % kRows;
      if (token < kBatch && first_row + row < kHidden)
        visit(round, token * kHidden + first_row + row, token * kPitch + row);
    }
  };

  Ring<decltype(tile_of), decltype(input_of)> ring(tile_of, input_of, choices);
  float* const plane = scratch.planes[ring.warp];
  ring.fill(team ? 0 : kSharedGroups);
  for (int i = ring.lane; i < kBatch * kPitch; i += 32) plane[i] = 0;
  choices.make(p.logits, p.slots);
  ring.fill(choices.groups_of[team]);
  wait_for_producer();
  ring.start(choices.groups_of[team]);
  Element residual[kRounds];
  for_each_output([&](int round, int at, int) { residual[round] = p.residual[at]; });

  SD_NO_UNROLL for (int own = 0; own < ring.tiles; ++own) {
    // A lane has sums for two of the group's pairs. All that they are added to is read first, so that nothing
    // waits in turn.
    const int group = choices.group_of(team, own), count = choices.count(group);
    float *rows[2], shares[2];
    SD_UNROLL for (int i = 0; i < 2; ++i) {
      const int pair = choices.first[group] + lesser(ring.lane % 4 * 2 + i, count - 1);
      rows[i] = plane + choices.token[pair] * kPitch, shares[i] = choices.weight[pair];
    }
    Product product = ring.multiply(tile_of(own));
    product.for_each_sum([&](int index, int i, int row, float& sum) {
      if (index < count) sum = rows[i][row] + shares[i] * sum;
    });
    product.for_each_sum([&](int index, int i, int row, float& sum) {
      if (index < count) rows[i][row] = sum;
    });
  }
  __syncthreads();
  for_each_output([&](int round, int at, int in_plane) {
    p.out[at] = Element(scratch.total(in_plane) + float(residual[round]));
  });
}
