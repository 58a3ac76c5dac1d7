"""The warps that compute. The softmax of one tile runs while tensor cores weigh the one before."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    warpgroup_mma,
    warpgroup_mma_wait,
)
from triton.language import condition

from unified_attn.ops import softmax
from unified_attn.ops.hopper.pipeline import (
    SCALAR,
    WARPGROUP_ROWS,
    Pipeline,
    begin_reading,
    column_offsets,
    end_reading,
    key_tiles,
    load_unit,
    row_offsets,
)
from unified_attn.ops.hopper.results import store_result
from unified_attn.ops.mask import hide_invisible
from unified_attn.ops.memory import (
    chunk_count,
    chunk_width,
    kv_scales,
)
from unified_attn.ops.operands import Operands
from unified_attn.ops.spec import Spec
from unified_attn.ops.tiles import HopperTile
from unified_attn.ops.work_list import Item, locate_rows


@gluon.constexpr_function
def product_layout(columns: int) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([3, 0], warps_per_cta=[4, 1], instr_shape=[16, columns, 16])


@gluon.jit
def zero_product(COLUMNS: gl.constexpr) -> gl.tensor:
    return gl.zeros([WARPGROUP_ROWS, COLUMNS], gl.float32, product_layout(COLUMNS))


@gluon.jit
def start_scores(
    pipeline: Pipeline, query_index: gl.tensor, count: gl.tensor, TILE: HopperTile
) -> gl.tensor:
    stage = begin_reading(pipeline.k, count)
    scores = zero_product(TILE.keys)
    for chunk in gl.static_range(len(pipeline.k.chunks)):
        q = pipeline.q.chunks[chunk].index(query_index)
        k = pipeline.k.chunks[chunk].index(stage).permute((1, 0))
        scores = warpgroup_mma(q, k, scores, use_acc=chunk > 0, is_async=True)
    return scores


@gluon.jit
def start_sums(
    pipeline: Pipeline, stage: gl.tensor, weights: gl.tensor, sums: gl.tuple
) -> gl.tuple:
    started: gl.tuple = ()
    for chunk in gl.static_range(len(sums)):
        operand = gl.convert_layout(weights, gl.DotOperandLayout(0, sums[chunk].type.layout, 2))
        v = pipeline.v.chunks[chunk].index(stage)
        started = started + (warpgroup_mma(operand, v, sums[chunk], is_async=True),)
    return started


@gluon.jit
def await_sums(pipeline: Pipeline, count: gl.tensor, started: gl.tuple) -> gl.tuple:
    sums: gl.tuple = ()
    for chunk in gl.static_range(len(started)):
        sums = sums + (warpgroup_mma_wait(0, deps=[started[chunk]]),)
    end_reading(pipeline.v, count)
    return sums


@gluon.jit
def scale_sums(sums: gl.tuple, factors: gl.tensor) -> gl.tuple:
    scaled: gl.tuple = ()
    for chunk in gl.static_range(len(sums)):
        by_row = gl.convert_layout(factors, gl.SliceLayout(1, sums[chunk].type.layout))
        scaled = scaled + (sums[chunk] * by_row[:, None],)
    return scaled


@gluon.jit
def weigh(
    scores: gl.tensor,
    item: Item,
    tile: gl.tensor,
    heads: gl.tensor,
    positions: gl.tensor,
    layer: Operands,
    scale: gl.tensor,
    peak: gl.tensor,
    total: gl.tensor,
    SPEC: Spec,
    TILE: HopperTile,
) -> gl.tuple:
    start = item.key_begin + tile * TILE.keys
    offsets = column_offsets(TILE.keys, gl.constexpr(scores.type.layout))
    scores, factor = softmax.adjust(scores, scale, layer.logits, heads, positions, start + offsets)
    scores = hide_invisible(scores, layer.work.spans, item, positions, start, offsets, SPEC)
    return softmax.update(scores, factor, peak, total)


@gluon.jit
def next_unit(pipeline: Pipeline, count: gl.tensor) -> gl.tuple:
    stage = begin_reading(pipeline.q, count)
    return gl.max(pipeline.units.index(stage).load(SCALAR), 0), stage


@gluon.jit
def multiply(
    pipeline: Pipeline, layer: Operands, SPEC: Spec, TILE: HopperTile, INDEX: gl.constexpr
) -> None:
    work, logits = layer.work, layer.logits
    DTYPE: gl.constexpr = pipeline.v.chunks[0].dtype
    MULTIPLIERS: gl.constexpr = TILE.rows // WARPGROUP_ROWS
    items_done, tiles_done = 0, 0
    unit, query_stage = next_unit(pipeline, items_done)
    while condition(unit >= 0, disable_licm=True):
        item, kv_head = load_unit(work, unit, SPEC)
        query_index = query_stage * MULTIPLIERS + INDEX
        first_row = item.first_row + INDEX * WARPGROUP_ROWS
        rows = first_row + row_offsets(WARPGROUP_ROWS, product_layout(TILE.keys))
        _, heads, positions = locate_rows(None, item, kv_head, rows, SPEC)
        peak, total = softmax.begin(logits, item, heads)
        key_scale, value_scale = kv_scales(layer.kv, kv_head, SPEC)
        scale = gl.full_like(peak, logits.scale * key_scale)

        scores = warpgroup_mma_wait(0, deps=[start_scores(pipeline, query_index, tiles_done, TILE)])
        end_reading(pipeline.k, tiles_done)
        exact, decay, peak, total = weigh(
            scores, item, 0, heads, positions, layer, scale, peak, total, SPEC, TILE
        )
        weights = exact.to(DTYPE)
        value_stage = begin_reading(pipeline.v, tiles_done)
        sums: gl.tuple = ()
        for chunk in gl.static_range(chunk_count(SPEC.value_size)):
            sums = sums + (zero_product(chunk_width(SPEC.value_size, chunk)),)

        for tile in range(1, key_tiles(item, TILE)):
            next_scores = start_scores(pipeline, query_index, tiles_done + 1, TILE)
            started = start_sums(pipeline, value_stage, weights, sums)
            scores = warpgroup_mma_wait(len(sums), deps=[next_scores])
            end_reading(pipeline.k, tiles_done + 1)
            exact, decay, peak, total = weigh(
                scores, item, tile, heads, positions, layer, scale, peak, total, SPEC, TILE
            )
            # ptxas would hoist the wait for the sums above the softmax. This wait does nothing
            # but pin the softmax, and ptxas moves nothing across the barrier's loop after it.
            exact, total = warpgroup_mma_wait(len(sums), deps=[exact, total])
            value_stage = begin_reading(pipeline.v, tiles_done + 1)
            sums = scale_sums(await_sums(pipeline, tiles_done, started), decay)
            weights = exact.to(DTYPE)
            tiles_done += 1

        end_reading(pipeline.q, items_done)
        sums = await_sums(pipeline, tiles_done, start_sums(pipeline, value_stage, weights, sums))
        tiles_done += 1
        items_done += 1

        norm, lse = softmax.finish(peak, total)
        store_result(
            layer, item, kv_head, first_row, scale_sums(sums, norm * value_scale), lse, SPEC
        )
        unit, query_stage = next_unit(pipeline, items_done)
