// The running softmax of a thread's two query rows, h = 0 and 1, in the layout of wgmma.cuh.
#pragma once
#include "jobs.cuh"
#include "wgmma.cuh"

constexpr float LOG2_E = 1.4426950408889634f, LN_2 = 0.6931471805599453f;

// A row keeps its old peak until a logit passes that by so much. Weights then reach 2^8, which
// either dtype holds as exactly as 1, and the totals seldom need rescaling.
constexpr float SLACK = 8;

inline float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
inline float fast_tanh(float x) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

// A row of a job, and where its results go. Partitions count as further heads there.
struct Row {
  int token, head;  // the token is counted from the job's first

  Row(const Tiling& tiling, const Job& job, u32 row)
      : token(row / u32(tiling.heads)), head(job.head + row % u32(tiling.heads)) {}

  bool exists(const Job& job) const { return token < job.tokens; }
  int result(const Tiling& tiling, const Job& job) const {
    return head * int(tiling.partitions) + job.partition;
  }
};

// Logits are kept in base 2. `row` is the thread's first row in the job, and the other is 8 on.
class Softmax {
  const Batch& batch;
  const Formula& formula;
  const Tiling& tiling;
  const Job& job;
  const int row;
  int positions[2];
  float peaks[2] = {MINUS_INFINITY, MINUS_INFINITY}, masses[2] = {};

  static int column(int i) { return i / 4 * 8 + i % 2; }
  int distance(int h, int first) const { return positions[h] - first - 2 * my_pair(); }

  // Returns the positive factor that still stands between z and the logits.
  float cap_and_bias(float (&z)[KEYS / 2], int first) const {
    if (formula.softcap) {
      const float inner = __fdividef(formula.scale, formula.softcap);
#pragma unroll
      for (int i = 0; i < KEYS / 2; ++i) z[i] = fast_tanh(z[i] * inner);
    }
    const float outer = (formula.softcap ? formula.softcap : formula.scale) * LOG2_E;
    if (outer > 0 && !formula.alibi_slopes) return outer;
#pragma unroll
    for (int i = 0; i < KEYS / 2; ++i) z[i] *= outer;
    if (formula.alibi_slopes) add_bias(z, first);
    return 1;
  }

  void add_bias(float (&z)[KEYS / 2], int first) const {
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const float slope = formula.alibi_slopes[Row(tiling, job, row + 8 * h).head] * LOG2_E;
      const float behind = distance(h, first);
#pragma unroll
      for (int i = 0; i < KEYS / 2; ++i)
        if (i / 2 % 2 == h) z[i] += slope * (column(i) - behind);
    }
  }

  // A later key has a negative distance, which is huge without its sign.
  void mask(float (&z)[KEYS / 2], int first) const {
#pragma unroll
    for (int i = 0; i < KEYS / 2; ++i)
      if (u32(distance(i / 2 % 2, first) - column(i)) >= u32(batch.window)) z[i] = MINUS_INFINITY;
  }

  static float largest(const float (&z)[KEYS / 2], int h) {
    float even = z[2 * h], odd = z[2 * h + 1];
#pragma unroll
    for (int i = 4 + 2 * h; i < KEYS / 2; i += 4)
      even = fmaxf(even, z[i]), odd = fmaxf(odd, z[i + 1]);
    float top = fmaxf(even, odd);
    top = fmaxf(top, __shfl_xor_sync(WHOLE_WARP, top, 1));
    return fmaxf(top, __shfl_xor_sync(WHOLE_WARP, top, 2));
  }

 public:
  float decays[2];  // what the totals so far must be multiplied by, after `weigh`

  Softmax(const Batch& batch, const Formula& formula, const Tiling& tiling, const Job& job, int row)
      : batch(batch), formula(formula), tiling(tiling), job(job), row(row) {
#pragma unroll
    for (int h = 0; h < 2; ++h)
      positions[h] = job.position + min(Row(tiling, job, row + 8 * h).token, job.tokens - 1);
  }

  // Turn the products q.k of the keys from `first` on into weights.
  void weigh(float (&z)[KEYS / 2], int first) {
    // A positive scale keeps the order of the logits, so it can wait for the exponent's FMA.
    const float scale = PLAIN ? formula.scale * LOG2_E : cap_and_bias(z, first);
    const bool later = first + KEYS - 1 > positions[0];
    if (__any_sync(WHOLE_WARP, later || positions[1] - first >= int(batch.window))) mask(z, first);
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const float top = largest(z, h) * scale;
      const bool risen = top > peaks[h] + SLACK;
      decays[h] = risen ? fast_exp2(peaks[h] - top) : 1;
      peaks[h] = risen ? top : peaks[h];
      masses[h] *= decays[h];
    }
#pragma unroll
    for (int i = 0; i < KEYS / 2; ++i) {
      const int h = i / 2 % 2;
      z[i] = fast_exp2(z[i] * scale - (peaks[h] == MINUS_INFINITY ? 0 : peaks[h]));
      masses[h] += z[i];
    }
  }

  // 0, but the compiler cannot tell, and must work out every weight first.
  u32 zero() const { return masses[0] + masses[1] < 0; }

  // Store the row's LSE, and return what turns its totals into the output.
  float finish(int h, float* lse) const {
    const Row mine(tiling, job, row + 8 * h);
    float mass = masses[h] + __shfl_xor_sync(WHOLE_WARP, masses[h], 1);
    mass += __shfl_xor_sync(WHOLE_WARP, mass, 2);
    float peak = peaks[h], decay = 1;
    if (formula.sinks && job.partition == 0) {
      const float sink = formula.sinks[mine.head] * LOG2_E;
      if (sink > peak) decay = fast_exp2(peak - sink), peak = sink;
      if (sink != MINUS_INFINITY) mass = mass * decay + fast_exp2(sink - peak);
    }
    if (lse && mine.exists(job) && my_pair() == 0)
      lse[(job.token + mine.token) * batch.q_heads * tiling.partitions + mine.result(tiling, job)] =
          (peak + __log2f(mass)) * LN_2;
    return mass == 0 ? 0 : __fdividef(decay, mass) * formula.v_scale;
  }
};

inline void round_weights(u32 (&weights)[KEYS / 4], const float (&z)[KEYS / 2]) {
#pragma unroll
  for (int i = 0; i < KEYS / 4; ++i) weights[i] = round_pair<BFLOAT>(z[2 * i], z[2 * i + 1]);
}

template <int N>
inline void rescale(float (&totals)[N], const float (&decays)[2]) {
  if (__all_sync(WHOLE_WARP, decays[0] == 1 && decays[1] == 1)) return;
#pragma unroll
  for (int i = 0; i < N; ++i) totals[i] *= decays[i / 2 % 2];
}

// Four threads each have one word of four chunks, and trade until each has a whole chunk.
inline void trade_words(u32 (&words)[4]) {
#pragma unroll
  for (int bit = 1; bit < 4; bit *= 2)
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (i & bit) continue;
      const bool upper = my_pair() & bit;
      const u32 got = __shfl_xor_sync(WHOLE_WARP, upper ? words[i] : words[i + bit], bit);
      words[i] = upper ? got : words[i], words[i + bit] = upper ? words[i + bit] : got;
    }
}

// Store the thread's two rows of totals, times their factors, as `lanes` lanes from `first` on.
template <int N>
inline void store_rows(const float (&totals)[N], const float (&factors)[2],
                       const Rows<Element>& out, const Tiling& tiling, const Job& job, int row,
                       int first, int lanes) {
#pragma unroll
  for (int h = 0; h < 2; ++h) {
    const Row mine(tiling, job, row + 8 * h);
    const int left = mine.exists(job) ? lanes - 8 * my_pair() : 0;
    Element* to = out.at(job.token + mine.token, mine.result(tiling, job)) + first + 8 * my_pair();
#pragma unroll
    for (int i = 0; i < N; i += 16) {
      Chunk<Element> chunk;
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const float* pair = totals + i + 4 * j + 2 * h;
        chunk.words[j] = round_pair<BFLOAT>(pair[0] * factors[h], pair[1] * factors[h]);
      }
      trade_words(chunk.words);
      chunk.store<true>(to + 2 * i, left - 2 * i);
    }
  }
}
