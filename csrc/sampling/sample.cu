// The last node of a step that samples. One cluster owns a row. It applies its slot's biases, penalties and
// token mask, then temperature, top-k, top-p and min-p in transformers' order, draws a token, and advances
// the row's inputs as greedy_advance.cu does.
//
// The draw is a Gumbel argmax whose noise is a hash of seed, index and token, so it is the same whoever has
// applied the filters. Nothing is sorted: the threads' maxima bound the top k from below, which leaves a
// short list for one block. Top-p is met by rejection: a draw beyond it is repeated among the tokens above
// that draw. Sums across threads are integers, so a replay is bit-identical.
// A NaN counts as infinity. A row that samples and has no finite maximum reports kNoToken.
//
// With kDraft above 1, so many neighbouring rows are one sequence's draft. Each counts the inputs up to its
// own as generated, and only the output ring is written. With kGuesses the logits are a drafter's: the draw
// takes the model's noise, but is not counted as generated, and has no log-probabilities.
//
// Before the PDL wait: the slots, positions and parameters. Assumes rows that start and end on multiples of
// kWidth logits.
#include <sampling/vocabulary.cuh>

struct Params {
  const Logit* logits;
  const Sampling* sampling;  // [slots]
  u32* marks;                // [slots, vocabulary]
  const float* biases;       // [slots, kBiases]
  const u32* masks;          // [slots, ceil(vocabulary / 32)]
  int *tokens, *slots, *positions;
  int* output_ring;     // [ring_depth, rows], in pinned host memory
  float* logprob_ring;  // [ring_depth, rows, 1 + 2 kTopLogprobs]: the choice's, then pairs of token and value
  i64 stride;
  int vocabulary, ring_depth;
};

SD_INLINE u64 scramble(u64 x) {  // SplitMix64
  x += 0x9e3779b97f4a7c15;
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9, x = (x ^ x >> 27) * 0x94d049bb133111eb;
  return x ^ x >> 31;
}

SD_INLINE u32 scramble(u32 x) {  // MurmurHash3's finalizer
  x = (x ^ x >> 16) * 0x85ebca6b, x = (x ^ x >> 13) * 0xc2b2ae35;
  return x ^ x >> 16;
}

// Gumbel noise in base 2. The draws that win have a small `u`, whose logarithm comes from the series.
SD_INLINE float gumbel(u64 key, int token) {
  const float u =
      (float(scramble(scramble(u32(token) + u32(key)) ^ u32(key >> 32))) + 0.5f) * 0x1.fffffep-33f;
  return -__log2f(u < 0x1p-6f ? u * (1 + u * (0.5f + u / 3)) : -0.69314718f * __log2f(1 - u));
}

// The lowest token with the highest logit.
SD_INLINE int first_with(const Pool& pool, float own_peak, float peak) {
  u32 best = 0;
  if (own_peak == peak)
    pool.each(
        [&](float logit, int token) { best = logit == peak && ~u32(token) > best ? ~u32(token) : best; });
  return int(~u32(pool.max(best)));
}

SD_INLINE int draw(const Pool& pool, const Sampling& s, float peak, float least, u64 key) {
  const float scale = __fdividef(kLog2e, s.temperature), least_power = __log2f(s.min_p);
  const auto power = [&](float logit) { return logit == peak ? 0.f : (logit - peak) * scale; };
  const auto mass_above = [&](u64 pivot) {
    float sum = 0;
    pool.each([&](float logit, int token) {
      sum += logit >= least && rank(logit, token) > pivot ? exp2f(power(logit)) : 0.f;
    });
    return pool.mass(sum);
  };
  const float allowed = s.top_p < 1 ? s.top_p * mass_above(0) : 0.f;
  SD_NO_UNROLL for (u64 pivot = 0;;) {
    float best = negative_infinity();
    u64 own = 0;
    pool.each([&](float logit, int token) {
      const float score = power(logit) + gumbel(key, token);
      if (score > best && logit >= least && power(logit) >= least_power && rank(logit, token) > pivot)
        best = score, own = rank(logit, token);
    });
    const u64 pace = own ? rank(best, int(own)) : 0, winner = pool.max(pace);
    if (s.top_p >= 1) return int(winner);
    pivot = pool.max(pace == winner ? own : 0);
    if (const float above = mass_above(pivot); above == 0 || above < allowed) return int(pivot);
  }
}

// Of the logits as the model gave them. Gives their log-sum-exp, and writes the likeliest tokens.
SD_INLINE float write_top_logprobs(const Pool& raw, int count, float* pairs) {
  float peak = 0, total = 0;
  u64 pivot = ~0ull;
  SD_NO_UNROLL for (int i = 0; i < count || i == 0; ++i) {
    u64 best = 0;
    raw.each([&](float logit, int token) {
      if (const u64 own = rank(logit, ~token); own < pivot && own > best) best = own;
    });
    pivot = raw.max(best);
    if (i == 0) {
      peak = logit_of(pivot >> 32);
      raw.each([&](float logit, int) { total += exp2f((logit - peak) * kLog2e); });
      total = peak + logf(raw.mass(total) * 0x1p-36f);
    }
    if (is_leader() && i < count)
      pairs[2 * i] = ~int(pivot), pairs[2 * i + 1] = logit_of(pivot >> 32) - total;
  }
  return total;
}

extern "C" __global__ void __launch_bounds__(kThreads, 1024 / kThreads)
    sd_sample(const __grid_constant__ Params p) {
  const int row = blockIdx.x / kCluster, position = p.positions[row], slot = p.slots[row];
  const Sampling s = p.sampling[slot < 0 ? 0 : slot];
  if (threadIdx.x == 0) shared().listed = shared().promising = 0;
  wait_for_producer();
  if (slot < 0) return;

  const int index = position - s.origin, place = position % p.ring_depth * (gridDim.x / kCluster) + row;
  const Logit* const logits = p.logits + row * p.stride;
  u32* const marks = p.marks + i64(slot) * p.vocabulary;
  float* const logprobs = p.logprob_ring + place * (1 + 2 * kTopLogprobs);
  int turn = 0;
  const Pool raw{{logits, p.vocabulary}, turn};
  const float total = kGuesses || s.logprobs < 0 ? 0.f : write_top_logprobs(raw, s.logprobs, logprobs + 1);

  const int drafted = row % kDraft;
  Pool pool{{logits, p.vocabulary, s.marked ? marks : nullptr, p.biases + slot * kBiases, s,
             index < s.min_new_tokens, p.tokens + row - drafted + 1, drafted,
             p.masks, s.masked ? slot * ceil_div(p.vocabulary, 32) : -1},
            turn};
  float own_peak = negative_infinity();
  pool.row.each<8 / sizeof(Logit)>([&](float logit, int) { own_peak = fmaxf(own_peak, logit); });
  const float peak = logit_of(pool.max(rank(own_peak)));

  int token = kNoToken;
  if (s.temperature == 0) {
    token = first_with(pool, own_peak, peak);
  } else if (fabsf(peak) != -negative_infinity()) {
    const int k = s.top_k < p.vocabulary ? s.top_k : 0;
    if (k > 0 && k <= kThreads / 2) pool.shorten(k, own_peak);
    if (pool.listed && block_rank() > 0) return;
    const u64 key = scramble(s.seed ^ scramble(u64(index)));
    token = draw(pool, s, peak, k ? pool.kth_logit(k) : negative_infinity(), key);
  }
  if (!pool.listed) sync_cluster();  // no block leaves while another reads it
  if (!is_leader()) return;
  p.output_ring[place] = token;
  if (!kGuesses && token != kNoToken && s.logprobs >= 0) logprobs[0] = float(logits[token]) - total;
  if (kDraft > 1) return;
  p.positions[row] = position + 1;
  if (token == kNoToken) return;
  p.tokens[row] = token;
  if (!kGuesses && s.marked) marks[token] = counted(marks[token]);
}
