// The producer-consumer pipeline: a ring of stages in shared memory, each with two barriers.
#pragma once
#include "ptx.cuh"

template <int STAGES>
struct Ring {
  Barrier full[STAGES], empty[STAGES];

  INLINE void init(int writers, int readers) {
    if (lane() > 0) return;
    UNROLL for (int i = 0; i < STAGES; ++i) full[i].init(writers), empty[i].init(readers);
  }
};

// A producer's or a consumer's position in a ring.
template <int STAGES>
struct Cursor {
  Ring<STAGES>& ring;
  int stage = 0;
  u32 phase = 0;

  INLINE Barrier& full() { return ring.full[stage]; }
  INLINE void await_full() { full().wait(phase); }
  INLINE void await_empty() { ring.empty[stage].wait(phase ^ 1); }  // Every stage starts empty.
  INLINE bool is_full() { return full().has_passed(phase); }
  INLINE bool is_empty() { return ring.empty[stage].has_passed(phase ^ 1); }
  INLINE void advance() {
    if (++stage == STAGES) stage = 0, phase ^= 1;
  }
  INLINE void release() {
    ring.empty[stage].arrive();
    advance();
  }
  // The same for a whole warp, which counts as so many readers. It is for stages that only `wgmma`
  // reads, since racecheck takes a thread's own reads as ordered only if that thread arrives.
  INLINE void release_for_warp(int readers = 1) {
    __syncwarp();
    ring.empty[stage].arrive_if(lane() == 0, readers);
    advance();
  }
  INLINE void skip(u32 count) {
    count += stage;
    stage = count % STAGES, phase ^= count / STAGES % 2;
  }
};
