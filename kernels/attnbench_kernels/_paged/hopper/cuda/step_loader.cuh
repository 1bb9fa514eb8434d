// The producer: a warpgroup that copies each work item's Q, K and V ahead of their use. Its first
// warp also draws the items.
//
// Eight threads copy a chunk of a row, so a thread has one of 8 columns in every 16th row. Each of
// the eight finds where one of those rows lies, and tells the others.
#pragma once
#include "step_widener.cuh"

// Draws a block's items from its own queue, and then from the other. A whole warp runs it.
class Scheduler {
  const Arguments& a;
  int queue, number;

 public:
  INLINE Scheduler(const Arguments& a) : a(a) {
    const Plan& plan = plan_of(a);
    // The first item takes several reads of the plan in a row. These bring them to L1 at once.
    prefetch_to_l1(plan.item_ends + min(32 * lane(), a.batch));
    prefetch_to_l1(plan.sequences + min(2 * lane(), a.batch));
    // Decode's blocks are spread evenly among the others.
    const int earlier = a.partitions.quotient(blockIdx.x * plan.decode_blocks);
    queue = a.partitions.quotient((blockIdx.x + 1) * plan.decode_blocks) - earlier;
    number = queue == DECODE ? plan.queue_starts[DECODE] + earlier : blockIdx.x - earlier;
  }

  // Asks for the next item's number, and does not wait for it.
  INLINE void draw() {
    // The last term is 0. With an address that all lanes share, the compiler adds code that waits.
    if (lane() == 0) number = atomicAdd(plan_of(a).next_item + queue + threadIdx.x / 512, 1);
  }

  INLINE WorkItem item() {
    auto exists = [&] {
      number = uniform(number);
      return number < uniform(plan_of(a).queue_starts[queue + 1]);
    };
    if (!exists()) {
      queue ^= 1;
      draw();
      if (!exists()) return {};
    }
    return work_item(a, number);
  }
};

class Loader {
  const Arguments& a;
  Shared& shared;
  const int row = threadIdx.x % WARPGROUP / 8, column = threadIdx.x % 8;
  const int located = row + 16 * column;  // the row of a tile that this thread finds
  const bool draws = uniform(row) == 0;
  Cursor<ITEM_STAGES> items{shared.item_ring};
  Cursor<1> q{shared.q_ring};
  Cursor<KV_STAGES> k{shared.k_ring}, v{shared.v_ring};

  Widener widener{shared};

  template <int TILE_ROWS, int BYTES, bool IS_FP8, int STAGES>
  INLINE void copy_tile(Cursor<STAGES>& cursor, char* tile, const char* tensor, u32 offset) const {
    constexpr int STRIDE = chunks(IS_FP8 ? 2 * BYTES : BYTES) * ATOM;
    const u32 to = shared_address(tile) + offset_in_tile(STRIDE, row, column);
    u32 offsets[TILE_ROWS / 16];
    UNROLL for (int i = 0; i < TILE_ROWS / 16; ++i) {
      offsets[i] = __shfl_sync(ALL_LANES, offset, i, 8);
    }
    cursor.await_empty();
    UNROLL for (int i = 0; i < TILE_ROWS / 16; ++i) {
      copy_row<BYTES, IS_FP8>(to + 2 * i * STRIDE, tensor, offsets[i], column);
    }
    if (!IS_FP8) cursor.full().arrive_after_copies();
    cursor.advance();
  }

  INLINE void copy_queries(const WorkItem& item) {
    const int own = item.unit.first_row + located, token = a.group.quotient(own);
    const u32 offset = a.q_strides.offset(item.sequence, head_of(a, item.unit.kv_head, own),
                                          a.cu_seqlens_q ? item.first_token + token : token);
    copy_tile<ROWS, Q_BYTES, false>(q, shared.q, a.q, token < item.q_len ? offset : MASKED);
  }

  INLINE void copy_item(const WorkItem& item, int tiles, Scheduler& scheduler) {
    const int* table = a.table + item.sequence * a.table_stride;
    const int stop = item.keys.stop, kv_head = item.unit.kv_head, v_first = first_vec(a);
    auto look_up = [&](int key) { return key < stop ? table[a.page.quotient(key)] : 0; };
    int key = item.keys.start + located, page = look_up(key);
    // The queries need no table, so they go first unless that means waiting.
    const bool queries_first = __any_sync(ALL_LANES, q.is_empty());
    if (queries_first) copy_queries(item);
    _Pragma("unroll 1") for (int tile = 0; tile < tiles; ++tile, key += KEYS) {
      if (tile == tiles - 1 && draws) scheduler.draw();
      const int slot = a.page.remainder(key);
      const u32 k_offset = key < stop ? a.k_strides.offset(page, kv_head, slot) : MASKED;
      const u32 v_offset = key < stop ? a.v_strides.offset(page, kv_head, slot) + v_first : MASKED;
      page = look_up(key + KEYS);
      if (row == 0 && key + 6 * KEYS < stop) prefetch(table + a.page.quotient(key + 6 * KEYS));
      copy_tile<KEYS, K_BYTES, FP8>(k, shared.k[k.stage], a.k, k_offset);
      if (FP8) widener.after_copy<false>();
      if (tile == 0 && !queries_first) copy_queries(item);
      copy_tile<KEYS, V_BYTES, FP8>(v, shared.v[v.stage], a.v, v_offset);
      if (FP8) widener.after_copy<true>();
    }
  }

 public:
  INLINE Loader(const Arguments& a, Shared& shared) : a(a), shared(shared) {}

  INLINE void run() {
    Scheduler scheduler(a);
    while (true) {
      if (draws) {
        const WorkItem next = scheduler.item();
        items.await_empty();
        if (lane() == 0) shared.items[items.stage] = next, items.full().arrive();
      }
      items.await_full();
      const int tiles = uniform(shared.items[items.stage].tiles);
      if (!tiles) break;
      copy_item(shared.items[items.stage], tiles, scheduler);
      items.release();
    }
    await_copies();
    if (FP8) widener.finish();
  }
};
