// One token of attention over paged keys and values: q/k norm, rotary, the cache write, softmax and the
// output gate.
//
// A block owns one split of the context for up to eight query heads of one key head. Each warp streams its
// own tiles, keys then values, through a ring of its own. Tokens and head dimensions are the MMA's 16-row
// operand and the heads its 8 columns, which halves the registers of the usual arrangement. With kSplits > 1,
// attention_merge.cu finishes.
//
// Before the PDL wait: slots, positions, the page table and old keys and values. So this kernel is for our
// own chain only, where no earlier node writes them. A row with a negative slot gives zeros and writes
// nothing else.
#include <attention/attention.cuh>

constexpr int kHeads = lesser(kGroup, 8), kHeadTiles = ceil_div(kGroup, 8);
constexpr int kPitch = (kDim + 8) * sizeof(Element);  // padded against bank conflicts
constexpr int kStageBytes = kTile * kPitch, kRingBytes = kStages * kStageBytes;
// Q heads, new keys, new values.
constexpr int kKeyRow = kHeads, kValueRow = kKeyRow + kWidth, kVectors = kValueRow + kWidth;
constexpr int kSteps = kDim / 16;
static_assert(kThreads == kWarps * 32 && kSharedBytes == kWarps * kRingBytes + kVectors * kPitch);
static_assert(kDim % 16 == 0 && kPage % kTile == 0 && kHeads * kPartialPitch * sizeof(float) <= kRingBytes);

// Norm and rotary for the vectors that one warp prepares. Element i becomes (x[i] own + x[partner] other) /
// rms, and both factors are known before the wait.
struct NewToken {
  static constexpr int kRounds = ceil_div(kVectors, kWarps), kHeld = ceil_div(kDim, 32),
                       kTurned = ceil_div(kRotary, 32);
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  float own[kRounds][kHeld], other[kRounds][kTurned];

  SD_INLINE int element(int j) const { return lesser(j * 32 + lane, kDim - 1); }
  static SD_INLINE int partner(int i) {
    return i >= kRotary ? i : i < kRotary / 2 ? i + kRotary / 2 : i - kRotary / 2;
  }

  // How many rows before this one a vector's token lies. Later tokens repeat this one.
  static SD_INLINE int behind(int row, int vector) {
    return vector < kKeyRow ? 0 : row % kWidth - lesser((vector - kKeyRow) % kWidth, row % kWidth);
  }

  SD_INLINE NewToken(const Params& p, int row, int position) {
    SD_UNROLL for (int j = 0; j < kHeld; ++j) {
      const int i = element(j);
      float sine = 0, cosine = 1;
      SD_UNROLL for (int r = 0; r < kRounds; ++r) {
        const int vector = r * kWarps + warp;
        if (j < kTurned && i < kRotary && (r == 0 || (kWidth > 1 && r * kWarps < kValueRow))) {
          // The angle is rounded to FP32 as the host rounds it, then reduced in FP64: sincosf would need
          // local memory.
          const double turns =
              double(float(position - behind(row, vector)) * p.frequencies[i % (kRotary / 2)]) *
              0.15915494309189535;
          sincospif(float(2 * (turns - rint(turns))), &sine, &cosine);
          cosine *= p.rotary_scale, sine *= i < kRotary / 2 ? -p.rotary_scale : p.rotary_scale;
        }
        const auto weight = [&](int at) {
          return kNorm ? float((vector < kKeyRow ? p.q_norm : p.k_norm)[at]) + kNormOffset : 1.f;
        };
        own[r][j] = vector >= kValueRow ? 1.f : weight(i) * cosine;
        if (j < kTurned) other[r][j] = vector >= kValueRow ? 0.f : weight(partner(i)) * sine;
      }
    }
  }

  // Leaves the vectors in shared memory; and this row's k and v in the cache at `cached`, unless that is
  // negative.
  SD_INLINE void prepare(const Params& p, int row, int kv_head, int first_in_group, char* vectors,
                         i64 cached) const {
    Element x[kRounds][kHeld], partners[kRounds][kTurned];
    SD_UNROLL for (int r = 0; r < kRounds; ++r) {
      const int vector = r * kWarps + warp,
                head = kv_head * kGroup + lesser(first_in_group + vector, kGroup - 1);
      const Element* from = vector < kKeyRow ? p.q + row * p.q_stride + head * kQueryPitch
                         : vector < kValueRow
                             ? p.k + (row - behind(row, vector)) * p.k_stride + kv_head * kDim
                             : p.v + (row - behind(row, vector)) * p.v_stride + kv_head * kDim;
      SD_UNROLL for (int j = 0; j < kHeld; ++j) x[r][j] = from[element(j)];
      SD_UNROLL for (int j = 0; j < kTurned; ++j) partners[r][j] = from[partner(element(j))];
    }
    SD_UNROLL for (int r = 0; r < kRounds; ++r) {
      const int vector = r * kWarps + warp;
      float squares = 0;
      SD_UNROLL for (int j = 0; j < kHeld; ++j) squares +=
          j * 32 + lane < kDim ? float(x[r][j]) * float(x[r][j]) : 0.f;
      const float scale =
          kNorm && vector < kValueRow ? rsqrtf(lane_sum(squares) * (1.f / kDim) + p.eps) : 1.f;
      SD_UNROLL for (int j = 0; j < kHeld; ++j) {
        const int i = j * 32 + lane;
        const Element value(
            (float(x[r][j]) * own[r][j] + (j < kTurned ? float(partners[r][j]) * other[r][j] : 0.f)) * scale);
        if (i >= kDim || vector >= kVectors) continue;
        reinterpret_cast<Element*>(vectors + vector * kPitch)[i] = value;
        if (cached >= 0 && vector >= kKeyRow && (vector - kKeyRow) % kWidth == row % kWidth)
          (vector == kKeyRow + row % kWidth ? p.keys : p.values)[cached + i] = value;
      }
    }
  }
};

// One warp's running softmax. A lane holds heads 2 (lane % 4) and the next. A tile has rows up to `last`,
// which is then repeated.
struct Softmax {
  const int lane = threadIdx.x % 32;
  u32 query[kSteps][2], weights[2];
  float peak[2] = {negative_infinity(), negative_infinity()}, total[2] = {}, sums[kSteps][4] = {};

  SD_INLINE explicit Softmax(const char* vectors) {
    const u32* head =
        reinterpret_cast<const u32*>(vectors + lesser(lane / 4, kHeads - 1) * kPitch) + lane % 4;
    SD_UNROLL for (int s = 0; s < kSteps; ++s) query[s][0] = head[s * 8], query[s][1] = head[s * 8 + 4];
  }

  // The tile's rows from `first` to before `end` count.
  SD_INLINE void score(const char* keys, int last, int first, int end, float scale) {
    float even[4] = {}, odd[4] = {};
    SD_UNROLL for (int s = 0; s < kSteps; ++s) {
      u32 k[4];
      load_matrices(k, keys + lesser(lane % 16, last) * kPitch + (2 * s + lane / 16) * 16);
      mma(s % 2 ? odd : even, k, query[s][0], query[s][1]);
    }
    float w[4];
    SD_UNROLL for (int i = 0; i < 4; ++i) {
      const int row = i / 2 * 8 + lane / 4;
      w[i] = (!kWindow || row >= first) && row < end ? (even[i] + odd[i]) * scale : negative_infinity();
    }
    SD_UNROLL for (int h = 0; h < 2; ++h) {
      const float top = fmaxf(peak[h], lane_max<4, 32>(fmaxf(w[h], w[h + 2]))), shrink = exp2f(peak[h] - top);
      w[h] = exp2f(w[h] - top), w[h + 2] = exp2f(w[h + 2] - top);
      peak[h] = top, total[h] = total[h] * shrink + w[h] + w[h + 2];
      SD_UNROLL for (int s = 0; s < kSteps; ++s) sums[s][h] *= shrink, sums[s][h + 2] *= shrink;
    }
    weights[0] = transpose_matrix(pack_pair(w[0], w[1])),
    weights[1] = transpose_matrix(pack_pair(w[2], w[3]));
  }

  SD_INLINE void gather(const char* values, int last) {
    SD_UNROLL for (int s = 0; s < kSteps; ++s) {
      u32 v[4];
      load_matrices_transposed(
          v, values + lesser(lane / 16 * 8 + lane % 8, last) * kPitch + (2 * s + lane / 8 % 2) * 16);
      mma(sums[s], v, weights[0], weights[1]);
    }
  }

  // For each head: the sums, the peak and the total.
  SD_INLINE void write(float* heads) const {
    SD_UNROLL for (int h = 0; h < 2; ++h) {
      const float all = lane_sum<4, 32>(total[h]);
      if (lane % 4 * 2 + h >= kHeads) continue;
      float* to = heads + (lane % 4 * 2 + h) * kPartialPitch;
      SD_UNROLL for (int s = 0; s < kSteps; ++s) to[s * 16 + lane / 4] = sums[s][h],
                                                                    to[s * 16 + 8 + lane / 4] =
                                                                        sums[s][h + 2];
      if (lane < 4) to[kDim] = peak[h], to[kDim + 1] = all;
    }
  }
};

extern "C" __global__ void __launch_bounds__(kThreads, 2)
    sd_attention_decode(const __grid_constant__ Params p) {
  release_dependents();
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  const int split = blockIdx.x, kv_head = blockIdx.y / kHeadTiles,
            first_in_group = blockIdx.y % kHeadTiles * 8, row = blockIdx.z;
  const int heads = lesser(kHeads, kGroup - first_in_group), first_head = kv_head * kGroup + first_in_group;
  const int slot = p.slots[row], position = p.positions[row];
  if (slot < 0 || split >= busy_splits(row, position)) {
    wait_for_producer();
    for (int i = threadIdx.x; kSplits == 1 && i < heads * kDim; i += kThreads)
      p.out[(i64(row) * p.kv_heads * kGroup + first_head) * kDim + i] = Element(0.f);
    return;
  }
  char* const ring = shared_memory() + warp * kRingBytes;
  char* const vectors = shared_memory() + kWarps * kRingBytes;
  const int old = old_tokens(row, position), new_tile = old_tiles(row, position),
            first_tile = split * kWarps + warp;
  const int seen = first_seen(position), origin = seen / kTile * kTile;
  const auto page_of = [&](int token) {
    return p.table[slot * p.table_stride + lesser(token, position) / kPage];
  };
  const auto offset_of = [&](int page, int token) {
    return ((i64(page) * p.kv_heads + kv_head) * kPage + token % kPage) * kDim;
  };

  // The ring takes a tile's keys, then its values. Each lane looks up the page of one of the next 32 tiles,
  // so that the stream seldom waits for the table. Stale rows, and those before the window, become zeros.
  constexpr int kStride = kSplits * kWarps * kTile;
  int next_token = origin + first_tile * kTile, requested = 0, pages = 0;
  bool values_next = false;
  const auto request = [&](int stage) {
    if (next_token < old && (!kWindow || seen < old)) {
      if (!values_next && requested % 32 == 0) pages = page_of(next_token + lane * kStride);
      const int page = __shfl_sync(~0u, pages, requested % 32);
      const Element* from = (values_next ? p.values : p.keys) + offset_of(page, next_token);
      SD_UNROLL for (int s = 0; s < kSteps; ++s) {
        const int chunk = s * 32 + lane, token = chunk / (kDim / 8);
        copy_async(ring + stage * kStageBytes + token * kPitch + chunk % (kDim / 8) * 16, from + chunk * 8,
                   (!kWindow || next_token + token >= seen) && next_token + token < old);
      }
      if (values_next) next_token += kStride, ++requested;
      values_next = !values_next;
    }
    commit_copies();
  };
  SD_NO_UNROLL for (int stage = 0; stage < kStages; ++stage) request(stage);
  const bool caches = first_in_group == 0 && new_tile / kWarps % kSplits == split;
  const i64 cached = caches ? offset_of(page_of(position), position) : -1;
  const NewToken token(p, row, position);

  wait_for_producer();
  constexpr int kRounds = ceil_div(kHeads * kDim / 4, kThreads);
  const auto for_each_output = [&](auto visit) {
    SD_UNROLL for (int r = 0; r < kRounds; ++r)
      if (const int i = (r * kThreads + threadIdx.x) * 4; i < heads * kDim) visit(r, i / kDim, i % kDim);
  };
  HeadOutput outputs[kRounds];
  if (kSplits == 1)
    for_each_output(
        [&](int r, int head, int column) { outputs[r] = HeadOutput(p, row, first_head + head, column); });
  token.prepare(p, row, kv_head, first_in_group, vectors, cached);
  __syncthreads();

  Softmax softmax(vectors);
  int stage = 0;
  const auto consume = [&](bool fresh, int vector, auto use) {
    wait_for_copies<kStages - 1>();
    __syncwarp();
    use(fresh ? vectors + vector * kPitch : ring + stage * kStageBytes, fresh ? kWidth - 1 : kTile - 1);
    __syncwarp();
    request(stage);
    stage = stage + 1 == kStages ? 0 : stage + 1;
  };
  SD_NO_UNROLL for (int tile = first_tile; tile <= new_tile; tile += kSplits * kWarps) {
    const bool fresh = tile == new_tile;
    consume(fresh, kKeyRow, [&](const char* keys, int last) {
      const int start = fresh ? old : origin + tile * kTile;
      softmax.score(keys, last, seen - start, (fresh ? position + 1 : old) - start,
                    p.scale * 1.4426950408889634f);
    });
    consume(fresh, kValueRow, [&](const char* values, int last) { softmax.gather(values, last); });
  }
  softmax.write(reinterpret_cast<float*>(ring));
  __syncthreads();

  for_each_output([&](int r, int head, int column) {
    const auto of_warp = [&](int w) {
      return reinterpret_cast<const float*>(shared_memory() + w * kRingBytes) + head * kPartialPitch;
    };
    float peak = negative_infinity(), total = 0;
    SD_UNROLL for (int w = 0; w < kWarps; ++w) peak = fmaxf(peak, of_warp(w)[kDim]);
    Vector<float, 4> sum = {};
    SD_UNROLL for (int w = 0; w < kWarps; ++w) {
      const float weight = exp2f(of_warp(w)[kDim] - peak);
      const auto part = load<4>(of_warp(w) + column);
      total += weight * of_warp(w)[kDim + 1];
      SD_UNROLL for (int j = 0; j < 4; ++j) sum.at[j] += weight * part.at[j];
    }
    SD_UNROLL for (int j = 0; j < 4; ++j) sum.at[j] = __fdividef(sum.at[j], total);
    if (kSplits == 1) return outputs[r].write(sum);
    float* to =
        p.partial + ((i64(row) * p.kv_heads * kGroup + first_head + head) * kSplits + split) * kPartialPitch;
    store(to + column, sum);
    if (column == 0) to[kDim] = peak + log2f(total);
  });
}
