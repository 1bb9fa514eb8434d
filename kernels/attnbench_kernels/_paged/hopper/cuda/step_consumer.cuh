// A consumer: a warpgroup that attends 64 rows of each work item, with an online softmax.
//
// It starts tile j's Q K^T together with tile j - 1's P V, and begins the softmax of tile j while
// P V runs. The two consumers take turns at starting their products (ping-pong), so that one's
// softmax also runs under the other's products.
#pragma once
#include "step_shared.cuh"
#include "tensor_cores.cuh"

// The row max is raised only when a thread's weights add up to more than this, which f16 holds.
constexpr float MOST_WEIGHT = 0x1p15f;
// Past this row max, its rounding would show in a fused multiply-subtract from it.
constexpr float HUGE_SCORE = 0x1p20f;

class Consumer {
  static constexpr int QK_STEPS = (QK_DIM + 15) / 16, PV_STEPS = KEYS / 16;
  // The output is accumulated in blocks of columns, each with its own `wgmma`.
  static constexpr int COLUMNS = 64 * chunks(2 * V_DIM);
  static constexpr int BLOCK = COLUMNS % 128 ? 64 : 128, BLOCKS = COLUMNS / BLOCK;
  // So many scores are exponentiated while P V still runs, into the registers that are spare.
  static constexpr int Q_REGISTERS = Q_IN_REGISTERS ? 4 * QK_STEPS : 20;
  static constexpr int SPARE = 216 - COLUMNS / 2 - KEYS * 3 / 4 - Q_REGISTERS;
  static constexpr int EARLY = SPARE < KEYS / 2 ? SPARE : KEYS / 2;
  static constexpr int TURNS = 2;  // the first of two named barriers
  using Scores = Accumulator<KEYS>;

  const Arguments& a;
  Shared& shared;
  const int group;
  const float score_scale = a.scale * tensor_scale(a.k_scale);
  Cursor<ITEM_STAGES> items{shared.item_ring};
  Cursor<1> q{shared.q_ring};
  Cursor<KV_STAGES> k{shared.k_ring}, v{shared.v_ring};

  bool alone;  // The other consumer has no rows in this item, and skips it.
  bool loaded;  // The next tiles of K and V were seen to be there.
  bool huge;  // A row max is past HUGE_SCORE, or a row has seen no key yet.
  // Each thread holds two rows of the accumulator; these arrays have an entry per row.
  int ahead[2];  // how far the row's own position is past the current tile's first key
  Softmax softmax[2];

  uint4 queries[Q_IN_REGISTERS ? QK_STEPS : 1];
  uint4 weights[PV_STEPS];
  Accumulator<BLOCK> acc[BLOCKS];

  INLINE int first_row() const { return threadIdx.x / 32 * 16; }  // of this warp, in the unit
  INLINE int readers() const { return alone ? 2 : 1; }  // that this warp stands for
  INLINE int own_row(int half) const { return first_row() + lane() / 4 + 8 * half; }

  INLINE void begin(const WorkItem& item) {
    UNROLL for (int h = 0; h < 2; ++h) {
      // A row that is not in use has a query of zeros, and takes the last row's mask.
      const int token = min(a.group.quotient(item.unit.first_row + own_row(h)), item.q_len - 1);
      ahead[h] = item.past + token - item.keys.start;
      softmax[h] = {};
    }
    UNROLL for (int b = 0; b < BLOCKS; ++b) acc[b] = {};
    q.await_full();
    if (Q_IN_REGISTERS) {
      const u32 own = offset_in_tile(Q_STRIDE, first_row() + lane() % 16, lane() / 16);
      UNROLL for (int s = 0; s < QK_STEPS; ++s) {
        queries[s] = ldmatrix(shared_address(shared.q) + (own ^ s % 4 * 32) + s / 4 * ATOM);
      }
      q.release();
    }
  }

  INLINE void start_qk(Scores& scores) {
    // The last term is 0. Without it the compiler keeps every step's descriptor in registers.
    const u32 own_rows = shared_address(shared.q) + group * 8 * Q_STRIDE + k.stage / 16 * 16;
    const u64 rows = descriptor(own_rows, Q_STRIDE);
    const u64 keys = descriptor(shared_address(shared.k[k.stage]), K_STRIDE);
    UNROLL for (int s = 0; s < QK_STEPS; ++s) {
      if constexpr (Q_IN_REGISTERS) {
        multiply(scores, queries[s], offset_by(keys, step_bytes(s)), s > 0);
      } else {
        multiply(scores, offset_by(rows, step_bytes(s)), offset_by(keys, step_bytes(s)), s > 0);
      }
    }
  }

  INLINE void start_pv() {
    const u64 values = descriptor(shared_address(shared.v[v.stage]), V_STRIDE);
    UNROLL for (int j = 0; j < PV_STEPS; ++j) {
      UNROLL for (int b = 0; b < BLOCKS; ++b) {
        const u32 bytes = 2 * j * V_STRIDE + b * BLOCK / 64 * ATOM;
        multiply<true>(acc[b], weights[j], offset_by(values, bytes));
      }
    }
    wgmma_commit();
  }

  INLINE void finish_pv() {
    wgmma_wait();
    UNROLL for (int b = 0; b < BLOCKS; ++b) acc[b].pin();
    v.release_for_warp(readers());
  }

  // Only the tiles on the diagonal and at the window's edge have anything to mask.
  INLINE void mask(Scores& scores) const {
    auto hide = [&](auto hidden) {
      UNROLL for (int h = 0; h < 2; ++h) {
        const int last = ahead[h] - lane() % 4 * 2;
        UNROLL for (int i = 0; i < Scores::EACH; ++i) {
          if (hidden(Scores::column(i), last)) scores.at(h, i) = minus_infinity();
        }
      }
    };
    if (__any_sync(ALL_LANES, ahead[0] < KEYS - 1)) {
      hide([](int key, int last) { return key > last; });
    }
    if (__any_sync(ALL_LANES, ahead[1] >= a.window)) {
      hide([&](int key, int last) { return key <= last - a.window; });
    }
  }

  // Exponentiates some scores from the row max as it stands, and leaves them as they are.
  template <int FROM, int TO>
  INLINE void exponentiate(const Scores& scores, float scale, Scores& powers, float (&sums)[2]) {
    UNROLL for (int i = FROM; i < TO; ++i) {
      const int h = i / 2 % 2;
      powers.x[i] = exp2_fast(fmaf(scores.x[i], scale, -softmax[h].row_max));
      sums[h] = i == 2 * h ? powers.x[i] : sums[h] + powers.x[i];
    }
  }

  template <bool FIRST>
  INLINE void raise_max_and_weigh(Scores& scores, float (&sums)[2]) {
    const float scale = CAPPED ? 1 : score_scale;
    float rescale[2];
    UNROLL for (int h = 0; h < 2; ++h) {
      const float highest = max_over_row(__fmul_rn(scores.highest(h), scale));
      rescale[h] = softmax[h].raise_max(highest - HEADROOM);
    }
    UNROLL for (int b = 0; !FIRST && b < BLOCKS; ++b) acc[b].scale(rescale);
    const float size = fmaxf(fabsf(softmax[0].row_max), fabsf(softmax[1].row_max));
    huge = __any_sync(ALL_LANES, size > HUGE_SCORE);
    if (huge) scores.scale({scale, scale});
    exponentiate<0, KEYS / 2>(scores, huge ? 1 : scale, scores, sums);
    scores.to_operands(weights);
  }

  // Looks without waiting, since even a wait that passes at once takes a hundred cycles.
  INLINE void look_ahead() { loaded = k.is_full() & v.is_full(); }

  template <bool FIRST>
  INLINE void attend_tile(bool last) {
    Scores scores;
    if (FIRST || !__all_sync(ALL_LANES, loaded)) {
      if (!FIRST) v.await_full();
      k.await_full();
    }
    // The loader wrote an fp8 tile with ordinary stores. A fence there would wait for its copies.
    if (FP8) fence_async_proxy();
    if (!alone) await_signal(TURNS + group);
    UNROLL for (int b = 0; b < BLOCKS; ++b) acc[b].pin();
    wgmma_fence();
    start_qk(scores);
    wgmma_commit();
    if (!FIRST) start_pv();
    if (!alone) signal(TURNS + 1 - group);
    const bool at_edge = __any_sync(ALL_LANES, ahead[0] < KEYS - 1 || ahead[1] >= a.window);

    wgmma_wait<FIRST ? 0 : 1>();
    scores.pin();
    if (FIRST) k.release_for_warp(readers());
    if (!Q_IN_REGISTERS && last) q.release();
    UNROLL for (int i = 0; CAPPED && i < KEYS / 2; ++i) {
      scores.x[i] = score_of(a, scores.x[i], score_scale);
    }
    if (at_edge) mask(scores);
    ahead[0] -= KEYS, ahead[1] -= KEYS;

    // Nearly every tile does without its own max: the weights' sum shows whether that was safe.
    float sums[2];
    if (!FIRST) {
      const float scale = CAPPED ? 1 : score_scale;
      Scores powers;
      exponentiate<0, EARLY>(scores, scale, powers, sums);
      // No sum is negative. Depending on them keeps the compiler from moving the wait up.
      k.release_for_warp(readers() + (sums[0] + sums[1] < -a.softcap));
      finish_pv();
      look_ahead();
      powers.template pin<EARLY>();
      exponentiate<EARLY, KEYS / 2>(scores, scale, powers, sums);
      powers.to_operands(weights);
    }
    if (FIRST || __any_sync(ALL_LANES, huge || !(sums[0] + sums[1] <= MOST_WEIGHT))) {
      raise_max_and_weigh<FIRST>(scores, sums);
    }
    if (FIRST) look_ahead();
    softmax[0].row_sum += sums[0], softmax[1].row_sum += sums[1];
  }

  INLINE void store(const WorkItem& item) {
    const bool whole = item.partial < 0;
    UNROLL for (int h = 0; h < 2; ++h) {
      const int row = item.unit.first_row + own_row(h), head = head_of(a, item.unit.kv_head, row);
      const bool exists = own_row(h) < item.rows, stores_lse = exists && lane() % 4 == 0;
      const u64 at = whole ? output_row(a, item.first_token, row, head) : item.partial + own_row(h);
      Softmax total = {softmax[h].row_max, sum_over_row(softmax[h].row_sum)};
      if (a.group.quotient(row) >= item.q_len) total = {};
      float factor = whole ? finalize(a, total, head, at, stores_lse) : total.inverse();
      if (FP8) factor *= a.v_factor * tensor_scale(a.v_scale);
      if (!whole && stores_lse) partial_lses(a)[at] = total.lse();
      uint4* to = (whole ? a.out : a.partials) + at * VECS + lane() % 4;
      if (V_PASSES > 1 && whole) to = output_of_pass(a, at) + lane() % 4;
      UNROLL for (int j = 0; j < (VECS + 3) / 4; ++j) {
        const uint4 vec = acc[j / (BLOCK / 32)].to_output(h, j % (BLOCK / 32), factor);
        if (exists && (VECS % 4 == 0 || 4 * j + lane() % 4 < VECS)) to[4 * j] = vec;
      }
    }
  }

  INLINE void attend(const WorkItem& item, int tiles) {
    begin(item);
    attend_tile<true>(tiles == 1);
    _Pragma("unroll 1") for (int left = tiles - 1; left > 0; --left) attend_tile<false>(left == 1);
    v.await_full();
    if (FP8) fence_async_proxy();
    UNROLL for (int b = 0; b < BLOCKS; ++b) acc[b].pin();
    wgmma_fence();
    start_pv();
    finish_pv();
    if (__any_sync(ALL_LANES, first_row() < item.rows)) store(item);
  }

 public:
  INLINE Consumer(const Arguments& a, Shared& shared, int group)
      : a(a), shared(shared), group(group) {}

  INLINE void run() {
    if (group == 1) signal(TURNS);
    while (true) {
      items.await_full();
      const WorkItem& item = shared.items[items.stage];
      const int tiles = uniform(item.tiles), rows = uniform(item.rows);
      if (!tiles) break;
      alone = rows <= ROWS / 2;
      if (alone && group == 1) {
        // Its next queries arrive after all of this item's tiles, so it cannot lap the rings.
        q.await_full();
        q.release();
        k.skip(tiles), v.skip(tiles);
      } else {
        attend(item, tiles);
      }
      items.release();
    }
    if (group == 0) await_signal(TURNS);
  }
};
