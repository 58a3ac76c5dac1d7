"""The warps that draw work and copy its tiles to shared memory.

They use cp.async rather than TMA: it follows any page table, and it zero-fills the rows past a
sequence's end, which may hold NaN. As in Triton's own pipelines, no proxy fence follows a copy.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    async_copy,
    fence_async_shared,
    mbarrier,
)
from triton.language import condition

from unified_attn.ops.fp8 import widen_in_place
from unified_attn.ops.hopper.pipeline import (
    SCALAR,
    WARPGROUP_ROWS,
    Pipeline,
    Ring,
    begin_filling,
    column_offsets,
    copy_layout,
    end_filling,
    key_tiles,
    load_unit,
    row_offsets,
)
from unified_attn.ops.memory import (
    chunk_count,
    chunk_of_rows,
    chunk_width,
    kv_rows,
    loadable,
    packed_rows,
    pages_of,
)
from unified_attn.ops.operands import Operands
from unified_attn.ops.quantization import dequantize, token_scales_of
from unified_attn.ops.spec import Spec
from unified_attn.ops.tiles import HopperTile
from unified_attn.ops.work_list import draw_unit, load_header, locate_rows


@gluon.jit
def chunk_pointers(
    rows: gl.tensor, live: gl.tensor, CHUNK: gl.constexpr, SIZE: gl.constexpr
) -> gl.tuple:
    offsets = column_offsets(chunk_width(SIZE, CHUNK), gl.constexpr(rows.type.layout.parent))
    return chunk_of_rows(rows, live, offsets, CHUNK * chunk_width(SIZE, 0), SIZE)


@gluon.jit
def copy_tile(
    ring: Ring, index: gl.tensor, rows: gl.tensor, live: gl.tensor, SIZE: gl.constexpr
) -> None:
    for chunk in gl.static_range(len(ring.chunks)):
        pointers, mask = chunk_pointers(rows, live, chunk, SIZE)
        async_copy.async_copy_global_to_shared(ring.chunks[chunk].index(index), pointers, mask)


@gluon.jit
def fetch_tile(rows: gl.tensor, live: gl.tensor, SIZE: gl.constexpr) -> gl.tuple:
    chunks: gl.tuple = ()
    for chunk in gl.static_range(chunk_count(SIZE)):
        pointers, mask = chunk_pointers(rows, live, chunk, SIZE)
        chunks = chunks + (gl.load(pointers, mask=mask, other=0.0, cache_modifier=".cg"),)
    return chunks


@gluon.jit
def fill_widened(ring: Ring, count: gl.tensor, codes: gl.tuple, scales: gl.tensor) -> None:
    DTYPE: gl.constexpr = ring.chunks[0].dtype
    stage = begin_filling(ring, count)
    for chunk in gl.static_range(len(codes)):
        if scales is None:
            wide = widen_in_place(codes[chunk], DTYPE)
        else:
            wide = dequantize((codes[chunk],), scales, DTYPE)[0]
        ring.chunks[chunk].index(stage).store(wide)
    fence_async_shared()
    end_filling(ring, count)


@gluon.jit
def fill(
    ring: Ring, count: gl.tensor, rows: gl.tensor, live: gl.tensor, SIZE: gl.constexpr
) -> None:
    copy_tile(ring, begin_filling(ring, count), rows, live, SIZE)
    end_filling(ring, count)


@gluon.jit
def announce(pipeline: Pipeline, count: gl.tensor, unit: gl.tensor) -> gl.tensor:
    stage = begin_filling(pipeline.q, count)
    pipeline.units.index(stage).store(gl.full([1], unit, gl.int32, SCALAR))
    mbarrier.arrive(pipeline.q.filled.index(stage))
    return stage


@gluon.jit
def load(pipeline: Pipeline, layer: Operands, SPEC: Spec, TILE: HopperTile) -> None:
    work, kv = layer.work, layer.kv
    # Wider rows copy faster; narrower ones leave each thread fewer pointers to hold.
    WIDTH: gl.constexpr = min(chunk_width(SPEC.key_size, 0), TILE.keys // 2)
    LAYOUT: gl.constexpr = copy_layout(WIDTH)
    MULTIPLIERS: gl.constexpr = TILE.rows // WARPGROUP_ROWS
    header = load_header(work)
    units = header.hopper_items * SPEC.kv_heads
    unit, items_done, tiles_done = gl.program_id(0), 0, 0
    while condition(unit < units, disable_licm=True):
        item, kv_head = load_unit(work, unit, SPEC)
        offsets = row_offsets(TILE.keys, LAYOUT)
        pages = pages_of(kv, item, item.key_begin + offsets, SPEC)
        stage = announce(pipeline, items_done, unit)
        for multiplier in range(MULTIPLIERS):
            rows = item.first_row + multiplier * WARPGROUP_ROWS
            query_rows = rows + row_offsets(WARPGROUP_ROWS, LAYOUT)
            tokens, heads, _ = locate_rows(None, item, kv_head, query_rows, SPEC)
            pointers, live = packed_rows(layer.query, tokens, heads), query_rows < item.end_row
            index = stage * MULTIPLIERS + multiplier
            copy_tile(pipeline.q, index, pointers, live, SPEC.key_size)
        end_filling(pipeline.q, items_done)
        items_done += 1

        for tile in range(key_tiles(item, TILE)):
            start = item.key_begin + tile * TILE.keys
            keys = start + offsets
            key_rows, value_rows = kv_rows(kv, item, kv_head, pages, start, offsets, SPEC)
            pages = pages_of(kv, item, keys + TILE.keys, SPEC)
            live_keys = loadable(item, keys, SPEC)
            if SPEC.fp8 or SPEC.token_scales:  # It passes through registers, to be widened.
                k = fetch_tile(key_rows, live_keys, SPEC.key_size)
                v = fetch_tile(value_rows, live_keys, SPEC.value_size)
                if SPEC.token_scales:
                    places = token_scales_of(key_rows, SPEC)
                    key_scales = gl.load(places[0], mask=live_keys, other=0.0)
                    value_scales = gl.load(places[1], mask=live_keys, other=0.0)
                fill_widened(pipeline.k, tiles_done, k, key_scales if SPEC.token_scales else None)
                fill_widened(pipeline.v, tiles_done, v, value_scales if SPEC.token_scales else None)
            else:
                fill(pipeline.k, tiles_done, key_rows, live_keys, SPEC.key_size)
                fill(pipeline.v, tiles_done, value_rows, live_keys, SPEC.value_size)
            tiles_done += 1

        unit = draw_unit(header.hopper_tickets, units, header.hopper_programs)

    announce(pipeline, items_done, -1)
    end_filling(pipeline.q, items_done)
    async_copy.commit_group()
    async_copy.wait_group(0)
