"""The first pass: a block attends one KV head's query rows to its part of the keys."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from attnbench_kernels._paged.gpu import pieces, schedule, softmax


# Only the five aligned pointers are specialised, so sizes and strides never cause a compilation.
@triton.jit(do_not_specialize=range(5, 50))
def paged_attend(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, out: tl.tensor, parts: tl.tensor,
    table: tl.tensor, lengths: tl.tensor, query_lengths: tl.tensor, sinks: tl.tensor,
    k_scale: tl.tensor, v_scale: tl.tensor, ends: tl.tensor, lse: tl.tensor,
    q_batch: int, q_row: int, q_head: int, table_batch: int,
    k_page: int, k_head: int, k_slot: int, v_page: int, v_head: int, v_slot: int,
    ks_page: int, ks_head: int, ks_slot: int, ks_block: int,
    vs_page: int, vs_head: int, vs_slot: int, vs_block: int,
    batch: int, width: int, kv_heads: int, group: int, capacity: int, window: int, reach: int,
    page_size: int, page_magic: int, page_shift: int, slots: int, lanes: int, part_rows: int,
    row_tiles: int, scale: float, softcap: float, v_factor: float, spare0: int, spare1: int,
    QK_DIM: tl.constexpr, V_DIM: tl.constexpr, K_CHUNKS: tl.constexpr, V_CHUNKS: tl.constexpr,
    V_IN_K: tl.constexpr, OPERAND: tl.constexpr, BLOCK_SCALED: tl.constexpr, CAPPED: tl.constexpr,
    ROWS: tl.constexpr, KEYS: tl.constexpr, STAGES: tl.constexpr, OVERLAP: tl.constexpr,
    PAGE: tl.constexpr, INDEX: tl.constexpr,
) -> None:  # fmt: skip
    PACKED: tl.constexpr = 2 if k.dtype.element_ty == tl.int16 else 1
    slot = tl.program_id(0) // (kv_heads * row_tiles)
    kv_head = tl.program_id(0) // row_tiles % kv_heads
    first_row = tl.program_id(0) % row_tiles * ROWS
    token = (first_row + tl.arange(0, ROWS)) // group
    head = kv_head * group + (first_row + tl.arange(0, ROWS)) % group
    k_columns = pieces.columns(K_CHUNKS, PACKED)
    v_columns = pieces.columns(V_CHUNKS, PACKED)
    if OVERLAP:
        gdc_wait()
        gdc_launch_dependents()

    if PACKED == 2 and not BLOCK_SCALED:
        scale *= tl.load(k_scale, schedule.given(k_scale), 1.0)
        v_factor *= tl.load(v_scale, schedule.given(v_scale), 1.0)
    if lanes > 0:
        sequence, begin, at, stop_at = slot // lanes, 0, 0, 1
    else:
        sequence, begin, share, total = schedule.locate(
            lengths, ends, batch, reach, slots, slot, lanes > 0
        )
        at = slot * share
        stop_at = tl.minimum(at + share, total)

    while at < stop_at:
        length = tl.minimum(tl.load(lengths + sequence), capacity)
        used = tl.load(query_lengths + sequence, schedule.given(query_lengths), width)
        q_at = pieces.row_pointers(
            q, sequence.to(tl.int64), token, head.to(tl.int64), (q_batch, q_row, q_head)
        )
        queries, q_factor = pieces.load_queries(
            q_at, token < tl.minimum(used, width), k_columns, QK_DIM, OPERAND
        )
        # A row sees the `seen` keys up to its position, and the tile's rows see low <= j < high.
        position = length - used + token
        seen = tl.where(token < used, tl.maximum(tl.minimum(position + 1, window), 0), 0)
        low = tl.maximum(length - used - window + 1, 0)
        high = length - used + tl.minimum((first_row + ROWS - 1) // group + 1, used)
        high = tl.where(used > 0, high, 0)
        if lanes > 0:
            tile = tl.maximum(length - used - window + 1 + first_row // group, 0) // KEYS
            start = (tile + (slot % lanes + lanes - tile % lanes) % lanes) * KEYS
            step, end, part, whole = lanes * KEYS, 1, slot, lanes == 1
        else:
            end = schedule.end_of(sequence, begin, length, ends, reach)
            start = low + (at - begin) * schedule.GRANULE
            if stop_at < end:
                high = tl.minimum(high, low + (stop_at - begin) * schedule.GRANULE)
            step, part = KEYS + lanes, schedule.part_of(slot, at == begin)
            whole = (at == begin) & (end <= stop_at)

        entries = table + sequence.to(tl.int64) * table_batch
        row_scale = tl.zeros([ROWS], tl.float32) + q_factor * scale
        peak = tl.full([ROWS], softmax.NOTHING, tl.float32)
        # Where warps divide a tile's keys, summing over keys costs a barrier, and so it waits.
        mass = tl.zeros([ROWS, KEYS] if ROWS < 64 else [ROWS], tl.float32)
        sums = ()
        for i in tl.static_range(len(v_columns)):
            sums += (tl.zeros([ROWS, v_columns[i].shape[0]], tl.float32),)
        for n in tl.range(tl.cdiv(high - start, step), num_stages=STAGES):
            keys = start + n * step + tl.arange(0, KEYS)
            live = (keys - low).to(tl.uint32) < (high - low).to(tl.uint32)
            if PAGE > 0:
                entry = (start + n * step) // PAGE + tl.arange(0, KEYS) // PAGE
                in_page = (tl.arange(0, KEYS) % PAGE).to(INDEX)
            else:
                entry = tl.umulhi((2 * keys).to(tl.uint32), page_magic.to(tl.uint32))
                entry = (entry >> page_shift.to(tl.uint32)).to(tl.int32)
                in_page = (keys - entry * page_size).to(INDEX)
            page = tl.load(entries + entry, live, 0).to(INDEX)
            k_rows = pieces.row_pointers(k, page, kv_head, in_page, (k_page, k_head, k_slot))
            k_tile = pieces.load_rows(k_rows, live, QK_DIM, K_CHUNKS, PACKED, OPERAND)
            k_scales, v_scales = (), ()
            if BLOCK_SCALED:
                k_scales = pieces.load_scales(
                    k_scale, page, kv_head, in_page, (ks_page, ks_head, ks_slot, ks_block),
                    live, len(K_CHUNKS),
                )  # fmt: skip
            if V_IN_K:
                v_tile, v_scales = k_tile, k_scales
            else:
                v_rows = pieces.row_pointers(v, page, kv_head, in_page, (v_page, v_head, v_slot))
                v_tile = pieces.load_rows(v_rows, live, V_DIM, V_CHUNKS, PACKED, OPERAND)
                if BLOCK_SCALED:
                    v_scales = pieces.load_scales(
                        v_scale, page, kv_head, in_page, (vs_page, vs_head, vs_slot, vs_block),
                        live, len(V_CHUNKS),
                    )  # fmt: skip
            scores = softmax.products(queries, k_tile, k_scales) * row_scale[:, None]
            if CAPPED:
                scores = softmax.capped(scores, softcap)
            last = tl.minimum(position, high - 1)
            behind = (last[:, None] - keys[None, :]).to(tl.uint32)
            visible = behind < tl.maximum(seen - position + last, 0).to(tl.uint32)[:, None]
            scores = tl.where(visible, scores, float("-inf"))
            peak, mass, sums = softmax.absorb(scores, v_tile, v_scales, peak, mass, sums)

        factor, log_mass = softmax.normalise(peak, tl.sum(mass, 1) if ROWS < 64 else mass)
        factor *= v_factor
        exists = token < width
        row = (tl.where(whole, sequence, part).to(tl.int64) * width + token) * (kv_heads * group)
        row += head
        if whole:
            factor *= softmax.conclude(log_mass, sinks, lse, head, row, exists)
            pieces.store_rows(out + row * V_DIM, exists, v_columns, V_DIM, sums, factor)
        else:
            pieces.store_rows(parts + row * V_DIM, exists, v_columns, V_DIM, sums, factor)
            tl.store(parts + part_rows.to(tl.int64) * V_DIM + row, log_mass, exists)
        sequence += 1
        begin = end
        at = end
