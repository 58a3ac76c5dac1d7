"""A softmax that does not look for each tile's maximum.

Weights are floating-point numbers, so any peak near the true one gives the same precision. We keep
the first tile's, and move it only when sums, which are needed anyway, show that weights have grown
large. That saves a quarter of the loop's instructions.

One leap of 2**127 cannot be undone afterwards. It leaves a total that is not finite, and the unit
is done again, carefully: with the maximum of every tile. Warps whose first logits are huge, and
so likely to leap, are careful from the start.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from unified_attn.ops.hopper.products import like_rows_of, scale_sums
from unified_attn.ops.hopper.warps import any_above

# In units of log 2.
HUGE_PEAK = gl.constexpr(48.0)
LARGEST_WEIGHT = gl.constexpr(14)  # float16 holds it.
SHRUNK_WEIGHT = gl.constexpr(4)


class Weights(NamedTuple):
    tile: Any
    by_lane: Any  # [rows, 4]: their sums, within each of the threads that share a row.
    peak: Any


@gluon.jit
def weigh(scores: gl.tensor, factor: gl.tensor, peak: gl.tensor, careful: gl.tensor) -> Weights:
    if careful:
        peak = gl.maximum(peak, gl.max(scores, 1) * factor)
    tile = gl.exp2(scores * factor[:, None] - peak[:, None])
    by_lane = gl.sum(gl.sum(tile.reshape([tile.shape[0], tile.shape[1] // 8, 4, 2]), 3), 1)
    return Weights(tile, by_lane, peak)


@gluon.jit
def needs_care(first_peak: gl.tensor) -> gl.tensor:
    """This includes rows that have seen no key yet."""
    return any_above(gl.abs(first_peak), HUGE_PEAK)


@gluon.jit
def settle(
    new: Weights, old_peak: gl.tensor, total: gl.tensor, sums: gl.tuple, careful: gl.tensor
) -> gl.tuple:
    """Bring new weights and earlier results to one peak. Returns weights, peak, total and sums."""
    tile, by_lane, peak = new.tile, new.by_lane, new.peak
    if any_above(by_lane, 2.0**LARGEST_WEIGHT) | careful:
        if not careful:
            largest = gl.convert_layout(gl.max(by_lane, 1), peak.type.layout)
            exponent = (largest.to(gl.int32, bitcast=True) >> 23) - 127
            peak += gl.maximum(exponent - SHRUNK_WEIGHT, 0)
            shrink = gl.exp2(old_peak - peak)
            tile *= shrink[:, None]
            by_lane *= like_rows_of(by_lane, shrink)
        decay = gl.exp2(old_peak - peak)
        sums = scale_sums(sums, decay)
        total *= like_rows_of(total, decay)
    return tile, peak, total + by_lane, sums
