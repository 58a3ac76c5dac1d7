"""The shared memory between the loader and the multipliers."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from unified_attn.ops.backward.tiles import HopperTile
from unified_attn.ops.hopper.pipeline import (
    PLAIN,
    WARPGROUP_ROWS,
    WARPGROUP_THREADS,
    Ring,
    allocate_barriers,
    tile_layout,
)
from unified_attn.ops.memory import chunk_count, chunk_width

MULTIPLIERS = gl.constexpr(2)
KEYS = gl.constexpr(MULTIPLIERS.value * WARPGROUP_ROWS.value)
SUMS_LAYOUT = gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=32)


class Pipeline(NamedTuple):
    keys: Ring  # Of keys, values, the number of their unit, and its segment.
    queries: Ring  # Of queries, the gradients of their results, log-sum-exps and deltas.
    # The gradients of the scores, which each multiplier needs of both. Two buffers alternate.
    scores: Any
    scored: Any  # A barrier for each.


@gluon.jit
def stage_of_chunks(chunks: gl.tuple, stage: gl.tensor) -> gl.tuple:
    tiles: gl.tuple = ()
    for chunk in gl.static_range(len(chunks)):
        tiles = tiles + (chunks[chunk].index(stage),)
    return tiles


@gluon.jit
def allocate_tiles(
    DTYPE: gl.constexpr, COUNT: gl.constexpr, ROWS: gl.constexpr, SIZE: gl.constexpr
) -> gl.tuple:
    chunks: gl.tuple = ()
    for chunk in gl.static_range(chunk_count(SIZE)):
        chunks = chunks + (
            gl.allocate_shared_memory(
                DTYPE,
                [COUNT, ROWS, chunk_width(SIZE, chunk)],
                tile_layout(chunk_width(SIZE, chunk), DTYPE),
            ),
        )
    return chunks


@gluon.jit
def allocate_pipeline(DTYPE: gl.constexpr, TILE: HopperTile) -> Pipeline:
    keys = Ring(
        (
            allocate_tiles(DTYPE, TILE.key_stages, KEYS, TILE.width),
            allocate_tiles(DTYPE, TILE.key_stages, KEYS, TILE.width),
            gl.allocate_shared_memory(gl.int32, [TILE.key_stages, 1], PLAIN),
            gl.allocate_shared_memory(gl.int32, [TILE.key_stages, 1], PLAIN),
        ),
        allocate_barriers(TILE.key_stages, WARPGROUP_THREADS + 1),  # One for the two numbers.
        allocate_barriers(TILE.key_stages, MULTIPLIERS),
    )
    queries = Ring(
        (
            allocate_tiles(DTYPE, TILE.stages, TILE.rows, TILE.width),
            allocate_tiles(DTYPE, TILE.stages, TILE.rows, TILE.width),
            gl.allocate_shared_memory(gl.float32, [TILE.stages, TILE.rows], PLAIN),
            gl.allocate_shared_memory(gl.float32, [TILE.stages, TILE.rows], PLAIN),
        ),
        allocate_barriers(TILE.stages, WARPGROUP_THREADS),
        allocate_barriers(TILE.stages, MULTIPLIERS),
    )
    scores = allocate_tiles(DTYPE, 2, KEYS, TILE.rows)[0]
    return Pipeline(keys, queries, scores, allocate_barriers(2, MULTIPLIERS))
