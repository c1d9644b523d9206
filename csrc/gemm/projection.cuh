// What all projections share: out = epilogue(norm(x) W^T + bias + term).
//
// W is up to four matrices, read where they lie, whose outputs stand side by side. A *tile* is kRows of their
// rows; when kGated, half are gate rows and half the matching up rows. A *panel* is 64 columns of a tile, of
// the tokens and of the norm's weight, in shared memory. A *plane* holds one warp group's FP32 sums for a
// tile; planes are added in index order, so a result never depends on timing.
//
// The norm costs no pass of its own: its weight multiplies the token fragments, the squares are summed by one
// more MMA, and 1 / rms scales the finished product.
//
// A *format* is a struct in formats/ that turns stored words into the MMA's operands. The launcher names one
// as `Weights`. Its kKind says what it provides:
//
//   plain, for every tactic (bf16.cuh is the model)
//     kPanelBytes       of a panel's weights
//     Loader<kTeam>     seeks a tile, and requests its part of a panel
//     fragment          16 rows by 16 columns of a panel that has landed
//   quantized, for skinny.cu, split_k.cu, mixed.cuh and the experts: see expanding.cuh
//   in tiles, each in the order in which it is read, for skinny.cu (packed.cuh is the model)
//     kPanelBytes       of a panel's weights
//     kK, kStride       the columns, and a tile's bytes: kHeadingBytes, then the panels
//     Heading           what a lane needs of a tile beside its panels
//     Decoder<kWarps>   reads a panel into `Words` in registers, which give the fragments
//
// The launcher also names a `Term`: `NoTerm`, or the `LowRankTerm` of lora/term.cuh.
//
// When kChooses, the outputs are logits, and each tile also writes its partial argmax for the greedy choice.
//
// Assumes k % 8 == 0, and 16-byte alignment for the rows of x and W and for the norm's weight.
#pragma once

#include <sampling/candidates.cuh>

constexpr int kMaxParts = 4;

enum class Kind { kPlain, kQuantized, kInTiles };

// What lora/expansion.cuh multiplies.
struct LowRank {
  const Element* shrunk;
  const void* b[kMaxParts];
  int rank[kMaxParts];  // 0 for a part without an adapter
};

struct Operands {
  const Element* weight[kMaxParts];
  const Element* bias[kMaxParts];  // null for a part without one
  const Element* x;
  const Element* norm;
  const Element* residual;  // laid out as `out`, which it may be
  Element* out;
  u64* candidates;  // [kTokens, kCandidates] or null
  i64 x_stride, out_stride;
  int first_column[kMaxParts];  // where each part's outputs start
  int n, k;
  float eps;
  int chained;
  const char *scales[kMaxParts], *extra[kMaxParts];  // of quantized parts, whose `weight` is their codes
  LowRank low_rank;
};

// In our own chain the next kernel may start at once. A host's kernel may take it that all but its direct
// predecessor have ended, so there the release comes only after the wait.
SD_INLINE void release_if_chained(const Operands& p) {
  if (p.chained) release_dependents();
}
SD_INLINE void wait_then_release(const Operands& p) {
  wait_for_producer();
  if (!p.chained) release_dependents();
}

constexpr int kHalves = kGated ? 2 : 1;
constexpr int kColumns = kRows / kHalves;  // outputs of a tile, for each token
constexpr int kPanelK = 64, kRowBytes = kPanelK * sizeof(Element);
// The sums, then the token's squares; no bank conflicts.
constexpr int kPlanePitch = ceil_div(kRows - 3, 16) * 16 + 4;
constexpr int kPlaneFloats = kTokens * kPlanePitch;

// Multiplies tokens by the norm's weight. The tokens are not yet divided by their rms, so FP16 could
// overflow. There the weight is scaled to at most 1 by a power of two, and `undo` scales the sums back.
struct Weighting {
  u32 shrink = power_pair(0);
  float undo = 1;

  Weighting() = default;

  // The whole warp calls it, before the PDL wait.
  SD_INLINE explicit Weighting(const Operands& p) {
    if constexpr (kNorm && kFp16) {
      u32 largest = power_pair(-1) >> 16;
      for (int column = threadIdx.x % 32 * 8; column < p.k; column += 256) {
        const auto own = load<8>(p.norm + column);
        SD_UNROLL for (const Element w : own.at)
          largest = (w.bits & 0x7fffu) > largest ? w.bits & 0x7fffu : largest;
      }
      const int exponent = lesser(int(warp_max(largest) >> 10) - 14 + kNormOffset, 14);
      shrink = power_pair(-exponent), undo = float(1 << exponent);
    }
  }

  // x w + x rounds once, so an offset too small to show in a 16-bit (1 + w) still counts.
  SD_INLINE u32 operator()(u32 x, u32 w) const {
    if (kFp16) return fma_pair(x, multiply_pair(w, shrink), kNormOffset ? multiply_pair(x, shrink) : 0u);
    return fma_pair(x, w, kNormOffset ? x : 0u);
  }
};

// The 16-byte chunks of a row are swizzled, so that one chunk of eight neighbouring rows covers all the
// banks.
SD_INLINE char* panel_chunk(char* panel, int row, int chunk) {
  return panel + row * kRowBytes + ((chunk ^ row) & 7) * 16;
}

// Of `parts`, the one behind an output column, advanced to that column's row. Null stays null.
template <typename Matrices>
SD_INLINE const Element* locate(const Matrices& p, const Element* const (&parts)[kMaxParts], int half,
                                int column, int pitch) {
  const Element* base = half ? parts[1] : parts[0];
  int row = column;
  SD_UNROLL for (int i = 1; i < (kGated ? 1 : kParts); ++i)
    if (column >= p.first_column[i]) base = parts[i], row = column - p.first_column[i];
  return kBias && !base ? nullptr : base + i64(row) * pitch;
}

// A weight of any format in rows. A plain one is its own codes.
struct Matrix {
  const char *codes, *scales, *extra;
};

struct MatrixRow {
  Matrix matrix;
  int index;
};

SD_INLINE int part_of(const Operands& p, int half, int column) {
  int part = half;
  SD_UNROLL for (int i = 1; i < (kGated ? 1 : kParts); ++i) part += column >= p.first_column[i];
  return part;
}

// The row behind an output column.
SD_INLINE MatrixRow matrix_row(const Operands& p, int half, int column) {
  const int part = part_of(p, half, column);
  return {{reinterpret_cast<const char*>(p.weight[part]), p.scales[part], p.extra[part]},
          kGated ? column : column - p.first_column[part]};
}

// Rows past n repeat the last one.
template <typename Matrices>
SD_INLINE const Element* row_of_tile(const Matrices& p, int tile, int row) {
  const int half = kGated && row >= kColumns;
  return locate(p, p.weight, half, lesser(tile * kColumns + row - half * kColumns, p.n - 1), p.k);
}

// A tile's outputs are `first` and on, as far as `end` allows.
struct Span {
  int first, end;
  bool plain = false;  // its weights are not quantized, though the format is
};

// Of kWidth neighbouring outputs in a tile.
struct Place {
  int token, offset;
};

// A term decides which outputs each of kTeam threads finishes in each round, and holds what it adds to them.
struct NoTerm {
  template <int kTeam>
  struct Share {
    static constexpr int kPerToken = kColumns / kWidth, kRounds = ceil_div(kTokens * kPerToken, kTeam);

    SD_INLINE Share(const Operands&, Span, int) {}
    static SD_INLINE Place place(int round, int thread) {
      const int index = round * kTeam + thread;
      return {index / kPerToken, index % kPerToken * kWidth};
    }
    static SD_INLINE bool is_inside(Place at) { return at.token < kTokens; }
    SD_INLINE float added_to(float value, int, int, int) const { return value; }
  };
};

// kTeam threads finish a tile, kWidth neighbouring outputs at a time. Bias, residual and term are fetched on
// construction, before the product, so that their latency is not added to the kernel's.
template <int kTeam, typename Term>
struct Epilogue {
  using Share = typename Term::template Share<kTeam>;
  static constexpr int kRounds = Share::kRounds;
  static_assert(kColumns % kWidth == 0);
  const int first, end, thread;
  const Share share;
  Vector<Element, kWidth> residual[kRounds], bias[kRounds][kHalves];

  template <typename Visit>
  SD_INLINE void for_each_output(Visit visit) const {
    SD_UNROLL for (int round = 0; round < kRounds; ++round) {
      const Place at = Share::place(round, thread);
      if (Share::is_inside(at) && first + at.offset < end)
        visit(round, at.token, at.offset, first + at.offset);
    }
  }

  SD_INLINE Epilogue(const Operands& p, Span span, int thread)
      : first(span.first), end(span.end), thread(thread), share(p, span, thread) {
    for_each_output([&](int round, int token, int, int column) {
      if (kResidual) residual[round] = load<kWidth>(p.residual + token * p.out_stride + column);
      SD_UNROLL for (int half = 0; half < (kBias ? kHalves : 0); ++half) {
        const Element* from = locate(p, p.bias, half, column, 1);
        bias[round][half] = from ? load<kWidth>(from) : Vector<Element, kWidth>{};
      }
    });
  }

  // `plane(i)` is the address of plane i of kPlanes.
  template <int kPlanes, typename Plane>
  SD_INLINE void finish(const Operands& p, Plane plane) const {
    u64 best[kRounds] = {};
    for_each_output([&](int round, int token, int offset, int column) {
      float sum[kHalves][kWidth] = {}, squares = 0;
      SD_UNROLL for (int i = 0; i < kPlanes; ++i) {
        const float* row = plane(i) + token * kPlanePitch;
        if (kNorm) squares += row[kRows];
        SD_UNROLL for (int half = 0; half < kHalves; ++half) {
          const auto part = load<kWidth>(row + half * kColumns + offset);
          SD_UNROLL for (int j = 0; j < kWidth; ++j) sum[half][j] += part.at[j];
        }
      }
      const float scale = kNorm ? rsqrtf(__fdividef(squares, float(p.k)) + p.eps) : 1.f;
      Vector<Element, kWidth> result;
      SD_UNROLL for (int j = 0; j < kWidth; ++j) {
        const auto product = [&](int half) {
          const float own = sum[half][j] * scale + (kBias ? float(bias[round][half].at[j]) : 0.f);
          return share.added_to(own, round, half, j);
        };
        const float value = kGated ? silu(product(0)) * product(kHalves - 1) : product(0);
        result.at[j] = Element(kResidual ? value + float(residual[round].at[j]) : value);
        if (kChooses) best[round] = better(best[round], candidate(result.at[j], column + j));
      }
      store(p.out + token * p.out_stride + column, result);
    });
    if (kChooses && p.candidates)
      SD_UNROLL for (int round = 0; round < kRounds; ++round)
          partial_argmax(p.candidates, Share::place(round, thread).token, best[round]);
  }

  // The same once each of a cluster's kBlocks has written its kPlanes. `sync` is a barrier for the threads of
  // one block. No block may leave before the cluster has met again, as its planes may still be read.
  template <int kBlocks, int kPlanes, typename Sync>
  SD_INLINE void finish_in_cluster(const Operands& p, float* planes, Sync sync) const {
    if (kBlocks > 1) publish_shared(), cluster_arrive(), cluster_wait();
    else sync();
    finish<kBlocks * kPlanes>(p, [&](int i) {
      return (kBlocks > 1 ? in_block(i / kPlanes, planes) : planes) + i % kPlanes * kPlaneFloats;
    });
  }
};
