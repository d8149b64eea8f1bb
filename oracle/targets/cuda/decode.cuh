// What `attend` and `reduce` share: their arguments, and how shares of a softmax are joined.
#pragma once
#include "batch.cuh"

using Part = PART_DTYPE;

constexpr int TILE = 16;  // tokens

// [tokens, q_heads, count] and, for `outputs`, lanes. Null if `attend` is to write the results.
struct Partitions {
  float *exp_sums, *max_logits;
  Part* outputs;
  i64 count, size;
};

// Some tokens' share of N lanes of a head: totals = sum exp(z - peak) v, mass = sum exp(z - peak).
template <int N>
struct Sum {
  float peak = MINUS_INFINITY, mass = 0, totals[N] = {};

  void add(const Sum& other) {
    const float top = fmaxf(peak, other.peak), shift = top == MINUS_INFINITY ? 0 : top;
    const float mine = __expf(peak - shift), theirs = __expf(other.peak - shift);
    peak = top, mass = mass * mine + other.mass * theirs;
#pragma unroll
    for (int i = 0; i < N; ++i) totals[i] = totals[i] * mine + other.totals[i] * theirs;
  }

  // The averages go to the lanes `first`, `first` + 32 and so on, as far as the head has them.
  template <class T>
  void store(T* head, int first, int head_size, float eps) const {
    const float inverse = mass == 0 ? 0 : __fdividef(1, mass + eps);
#pragma unroll
    for (int i = 0; i < N; ++i)
      if (first + 32 * i < head_size) head[first + 32 * i] = from_float<T>(totals[i] * inverse);
  }
};

// The tokens that a query sees, and how they fall into partitions. These have the size
// that was asked for unless they would be too few, so the host needs to know no length.
struct Context {
  int seq, length, start, origin, size;

  Context(const Batch& batch, const Partitions& partitions, int query) {
    seq = min(query, int(batch.seqs) - 1), length = batch.seq_lens[seq];
    if (batch.query_start) locate(batch, query);
    start = max(length - int(batch.window), 0);
    origin = start / TILE * TILE;
    const int least = ceil_div(length - origin, partitions.count);
    size = least <= partitions.size ? partitions.size : ceil_div(least, TILE) * TILE;
  }
  int partitions() const { return ceil_div(length - origin, size); }

  // In a batch of decodes the first guess is right. A padding row sees nothing.
  void locate(const Batch& batch, int query) {
    const int* starts = batch.query_start;
    int end = starts[seq + 1];
    if ((query < starts[seq]) | (query >= end)) {
      seq = 0;
      for (int last = batch.seqs - 1; seq < last;) {
        const int middle = (seq + last) / 2;
        if (query < starts[middle + 1]) last = middle;
        else seq = middle + 1;
      }
      end = starts[seq + 1], length = batch.seq_lens[seq];
    }
    length = query < end ? max(length - (end - 1 - query), 0) : 0;
  }
};

template <int N>
inline void finish(Sum<N> sum, const Formula& formula, const Results& results, const Batch& batch,
                   int query, int head, int lane, int head_size) {
  if (formula.sinks) sum.add({formula.sinks[head], 1});
  sum.store(results.out.at(query, head), lane, head_size, formula.eps);
  if (results.lse && lane == 0)
    results.lse[query * batch.q_heads + head] = sum.peak + __logf(sum.mass);
}
