// The two warps of mixed.cuh that fill the ring. One requests codes and tokens from the copy engine (TMA).
// The other copies the scales, whose rows are too narrow for that.
#pragma once

#include <gemm/mixed_ring.cuh>

// A tile may run on from one weight into the next, so it comes in boxes of kBox rows, which lie within one.
template <int kHeight, int kBox, int kLine, int kLines>
SD_INLINE void request_boxes(const Params& p, Span span, char* stage, int along_k, Barrier& landed) {
  const int* const firsts = p.operands.first_column;
  landed.arrive_expecting(kHeight * kLines * kLine);
  SD_NO_UNROLL for (int row = 0; row < kHeight; row += kBox) {
    int part = kGated && row >= kColumns;
    const int column = span.first + row - part * kColumns;
    SD_UNROLL for (int i = 1; i < (kGated ? 1 : kParts); ++i)
      part += lesser(column, span.end - 1) >= firsts[i];
    const int own = kGated ? column : column - firsts[part];
    SD_UNROLL for (int line = 0; line < kLines; ++line)
      copy_box(stage + (line * kHeight + row) * kLine, p.weight[part], own, along_k * kLines + line, landed,
               true);
  }
}

// The first tokens are left to a stager, so that this thread fills the ring before it waits for the producer.
SD_INLINE void request_lines(const Params& p, Walk& walk) {
  Signals& signals = walk.signals;
  int left = walk.all_stages();
  walk.for_each_tile([&](Span span, int) {
    walk.for_each_stage([&](int along_k) {
      const int slot = walk.slot;
      if (walk.phase == 1 && slot == 0) wait_for_producer();
      if (walk.phase > 0) signals.spent[slot].wait(walk.phase - 1), walk.request_tokens(p.x, along_k, slot);
      if (kNorm) {
        signals.tokens_in[slot].arrive_expecting(kScalesAt - kNormAt);
        copy_box(walk.stage() + kNormAt, p.norm, 0, 2 * kDepth * along_k, signals.tokens_in[slot]);
      }
      Barrier& landed = signals.ready[slot];
      if (kPlainParts && span.plain)
        request_boxes<kPlainRows, kPlainBox, 128, 2 * kDepth>(p, span, walk.stage(), along_k, landed);
      else request_boxes<kRows, kBox, kCodeLine, kCodeLines>(p, span, walk.stage(), along_k, landed);
      if (--left == p.lead) release_if_chained(p.operands);
    });
  });
}

SD_INLINE void request_first_tokens(const Params& p, Walk walk) {
  walk.for_each_tile([&](Span, int) {
    SD_NO_UNROLL for (int along_k = walk.first; along_k < walk.end && walk.slot < kStages; ++along_k)
      walk.request_tokens(p.x, along_k, walk.slot++);
  });
}

SD_INLINE void request_scales(Walk& walk, int lane) {
  walk.for_each_tile([&](Span span, int) {
    typename Weights::template ScaleLoader<32> scales;
    scales.seek([&](int row) { return Tiles::row_of(walk.p, span, row); }, lane, walk.p.k);
    walk.for_each_stage([&](int along_k) {
      Barrier& landed = walk.signals.ready[walk.slot];
      if (walk.phase == 1 && walk.slot == 0) wait_for_producer();  // or it would spin for as long
      if (walk.phase > 0) walk.signals.spent[walk.slot].wait(walk.phase - 1);
      scales.request(!span.plain, walk.stage() + kScalesAt, lane, along_k);
      landed.arrive_when_copied();
      landed.arrive();  // for what the loader wrote itself
    });
  });
  commit_copies(), wait_for_copies<0>();
}
