// Paged decode. A block serves one head of one sequence, a page at a time, with a thread for each
// lane. Compiled for HEAD, PAGE, Q_HEADS and KV_HEADS.

__device__ void copy_async(float* to, const float* from) {
  const unsigned address = __cvta_generic_to_shared(to);
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(address), "l"(from) : "memory");
}

__device__ void wait_for_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

extern "C" __global__ void decode(float* out, const float* q, const float* k_cache,
                                  const float* v_cache, const int* block_table,
                                  const int* seq_lens, int table_width, float scale) {
  __shared__ float query[HEAD], keys[PAGE][HEAD + 1], logits[PAGE];
  const long long seq = blockIdx.x, head = blockIdx.y, lane = threadIdx.x;
  const long long own = (seq * Q_HEADS + head) * HEAD + lane;
  const int* pages = block_table + seq * table_width;
  const int seq_len = seq_lens[seq], stride = KV_HEADS * HEAD;
  query[lane] = q[own];

  float peak = -3e38f, mass = 0, total = 0;
  for (int first = 0; first < seq_len; first += PAGE) {
    const long long page = pages[first / PAGE];
    const long long start = page * PAGE * stride + head / (Q_HEADS / KV_HEADS) * HEAD + lane;
    const int used = min(PAGE, seq_len - first);
    for (int i = 0; i < used; ++i) copy_async(&keys[i][lane], k_cache + start + i * stride);
    wait_for_copies();
    __syncthreads();  // the keys are there, and the last logits have been read
    if (lane < used) {
      float dot = 0;
      for (int j = 0; j < HEAD; ++j) dot += query[j] * keys[lane][j];
      logits[lane] = dot * scale;
    }
    __syncthreads();  // the logits are there, and the keys have been read
    float new_peak = peak;
    for (int i = 0; i < used; ++i) new_peak = fmaxf(new_peak, logits[i]);
    const float decay = expf(peak - new_peak);
    peak = new_peak, mass *= decay, total *= decay;
    for (int i = 0; i < used; ++i) {
      const float weight = expf(logits[i] - peak);
      mass += weight, total += weight * v_cache[start + i * stride];
    }
  }
  out[own] = seq_len ? total / mass : 0;
}
