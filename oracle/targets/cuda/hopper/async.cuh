// Hopper's instructions for warps with different tasks: barriers, and the copy engine (TMA).
#pragma once
#include "../batch.cuh"

constexpr int WARPGROUP = 128;  // threads

inline int my_lane() { return threadIdx.x % 32; }
inline u32 shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// A warpgroup gives registers to the others, or takes them, until each thread has COUNT.
template <int COUNT>
inline void give_registers() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT)); }
template <int COUNT>
inline void take_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT)); }

// Wait until so many threads have come to the barrier with this number.
inline void meet(int id, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

// Orders this thread's use of shared memory before that of the tensor cores and the copy engine.
inline void fence_async() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// A phase ends when all its warps have arrived, and all the bytes that they announced.
struct Barrier {
  i64 state;

  void init(int warps) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(warps));
  }
  // One thread arrives for its warp. Behind a branch, the warp would count as divergent.
  void arrive() {
    __syncwarp();
    asm volatile("{ .reg .pred first; setp.eq.u32 first, %1, 0;\n"
                 "@first mbarrier.arrive.shared.b64 _, [%0]; }"
                 ::"r"(shared_address(this)), "r"(my_lane()) : "memory");
  }
  void announce(int bytes) {
    asm volatile("{ .reg .pred first; setp.eq.u32 first, %1, 0;\n"
                 "@first mbarrier.arrive.expect_tx.shared.b64 _, [%0], %2; }"
                 ::"r"(shared_address(this)), "r"(my_lane()), "r"(bytes) : "memory");
    __syncwarp();
  }
  // Only the phase's parity counts. The phase before the first has ended from the start.
  void wait(u32 phase) {
    asm volatile("{ .reg .pred ended;\n"
                 "again: mbarrier.try_wait.parity.shared.b64 ended, [%0], %1;\n"
                 "@!ended bra again; }" ::"r"(shared_address(this)), "r"(phase & 1) : "memory");
  }
};

// The barriers of N buffers that writers fill in turn for readers. Use n has buffer n % N.
template <int N>
struct Ring {
  Barrier filled[N], emptied[N];

  void init(int writers, int readers) {
    for (int i = 0; i < N; ++i) filled[i].init(writers), emptied[i].init(readers);
  }
  // A writer waits for the buffer, and gets the barrier at which to arrive when it is full.
  Barrier& reserve(u32 n) {
    emptied[n % N].wait(n / N + 1);
    return filled[n % N];
  }
  void wait(u32 n) { filled[n % N].wait(n / N); }
  void release(u32 n) { emptied[n % N].arrive(); }
};

// A thread's own copy of 16 bytes to shared memory, or of zeros if they do not exist.
inline void copy_chunk(void* to, const void* from, bool exists) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
               ::"r"(shared_address(to)), "l"(from), "r"(exists ? 16 : 0));
}
inline void await_chunks() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// Describes a tensor of four axes to the copy engine, and the size of the boxes that it copies.
struct alignas(64) TensorMap { i64 opaque[16]; };

// Copy the box that starts at [i, j, k, lane]. What lies outside the tensor arrives as zeros.
inline void copy_box(u32 to, const TensorMap& map, int i, int j, int k, int lane, Barrier& done) {
  asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
               " [%0], [%1, {%2, %3, %4, %5}], [%6];"
               ::"r"(to), "l"(&map), "r"(lane), "r"(k), "r"(j), "r"(i), "r"(shared_address(&done))
               : "memory");
}

// Bring such a box into the L2 cache.
inline void prefetch_box(const TensorMap& map, int i, int j, int k, int lane) {
  asm volatile("cp.async.bulk.prefetch.tensor.4d.L2.global [%0, {%1, %2, %3, %4}];"
               ::"l"(&map), "r"(lane), "r"(k), "r"(j), "r"(i));
}
