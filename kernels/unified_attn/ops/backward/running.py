"""Run the backward pass of one layer."""

from functools import cache
from typing import Any

import torch
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from unified_attn import gradients as plain
from unified_attn.gradients import Forward, Gradients
from unified_attn.ops import resources
from unified_attn.ops.arguments import readable, writable
from unified_attn.ops.backward import rows, tiles
from unified_attn.ops.backward.hopper.kernel import attention_backward_hopper
from unified_attn.ops.backward.hopper.wide import attention_backward_wide
from unified_attn.ops.backward.layer import Layer, Shape
from unified_attn.ops.backward.portable import attention_backward_keys, attention_backward_queries
from unified_attn.ops.backward.units import count_units
from unified_attn.ops.hopper.pipeline import tile_layout
from unified_attn.ops.launcher import Address, Aligned, traits
from unified_attn.ops.memory import NO_ROWS
from unified_attn.ops.offsets import Table
from unified_attn.ops.spec import constants

# With fewer keys to a sequence, the Hopper kernel's tiles are half empty.
HOPPER_MIN_KEYS = 65


def gradients(forward: Forward, out_grad: torch.Tensor, lse_grad: torch.Tensor | None) -> Gradients:
    setup = resources.setup_for(forward.geometry, forward.query.device)
    shape, chosen = _choices(setup, forward.causal)
    if chosen is None:
        return plain.gradients(forward, out_grad, lse_grad)
    backward, hopper = Backward(setup, shape, forward, out_grad), chosen.hopper
    # It adds to the queries' gradients in whichever order its programs arrive.
    ordered = torch.are_deterministic_algorithms_enabled()
    if hopper and forward.max_kv_len >= HOPPER_MIN_KEYS and not ordered:
        return backward.in_one_loop(hopper, lse_grad)
    return backward.in_two_loops(chosen, lse_grad)


@cache
def _choices(setup: resources.Setup, causal: bool) -> tuple[Shape, tiles.Tiles | None]:
    geometry = setup.geometry
    shape = Shape(
        heads=geometry.query_heads,
        group=geometry.group,
        key_size=geometry.key_size,
        value_size=geometry.value_size,
        causal=causal,
        window=geometry.window or 0,
        interpreted=setup.chip.backend == "interpreter",
    )
    return constants(shape), tiles.choose(geometry, setup.chip)


@cache
def _sums_layout(columns: int) -> gl.NVMMASharedLayout:
    return tile_layout(columns, gl.float32)


class Backward:
    """The buffers and launches of one call."""

    def __init__(
        self, setup: resources.Setup, shape: Shape, forward: Forward, out_grad: torch.Tensor
    ) -> None:
        self.forward, self.geometry, scoring = forward, forward.geometry, forward.scoring
        self.setup, self.shape = setup, shape
        self.tokens, self.heads, _ = forward.query.shape
        self.segments = forward.table.shape[1] - 1

        lse, self.delta = (forward.lse.new_empty(self.heads, self.tokens) for _ in range(2))
        places = self.places = forward.places
        inputs = (
            readable(forward.query, places.query),
            readable(forward.key, places.key),
            readable(forward.value, places.key),
            readable(out_grad, places.query),
        )
        self.layer = Layer(
            Table(*map(Address.of, forward.table.unbind())),
            *inputs,
            Address.of(lse),
            Address.of(self.delta),
            scoring.scale,
            scoring.softcap,
        )
        self.variant = (forward.causal, scoring.softcap is None, traits(*inputs))
        self.query_grad = forward.query.new_empty(forward.query.shape)
        self.query_target = writable(self.query_grad, places.query)

    def in_two_loops(self, chosen: tiles.Tiles, lse_grad: torch.Tensor | None) -> Gradients:
        tile = chosen.keys
        key_grad, value_grad, units, fold, section = self._divide_keys(tile.keys)
        keys, values = (writable(x, self.places.key) for x in (key_grad, value_grad))
        sizes = (self.segments, self.tokens, fold, section)
        if isinstance(tile, tiles.HopperTile):
            tickets = Address.of(self.forward.table.new_empty(1))
            self._begin(lse_grad, None, tickets, 0)
            self._launch(
                attention_backward_wide,
                fold,
                min(units, self.setup.chip.sms),
                *(keys, values, *sizes, units, tickets, self.shape, constants(tile)),
            )
        else:
            self._begin(lse_grad, None, None, 0)
            loops = ((keys, NO_ROWS), (NO_ROWS, values)) if chosen.apart else ((keys, values),)
            for targets in loops:
                self._launch(
                    attention_backward_keys,
                    (fold, targets[0] is NO_ROWS),
                    units,
                    *(*targets, *sizes, self.shape, constants(tile)),
                    num_warps=tile.warps,
                )
        tile = chosen.queries
        self._launch(
            attention_backward_queries,
            None,
            count_units(self.tokens, self.segments, tile.rows, self.heads),
            *(self.query_target, self.segments, self.tokens, section * fold),
            *(self.shape, constants(tile)),
            num_warps=tile.warps,
        )
        return self._results(key_grad, value_grad)

    def in_one_loop(self, tile: tiles.HopperTile, lse_grad: torch.Tensor | None) -> Gradients:
        size = [self.heads * self.tokens, tile.width]
        sums = self.delta.new_empty(size)
        tickets = Address.of(self.forward.table.new_empty(1))
        self._begin(lse_grad, Aligned.of(sums), tickets, tile.width)
        key_grad, value_grad, units, fold, section = self._divide_keys(tile.keys)
        targets = [
            TensorDescriptor(sums, size, [tile.width, 1], [64, columns], _sums_layout(columns))
            if columns
            else None
            for columns in (64, tile.width % 64)
        ]
        self._launch(
            attention_backward_hopper,
            fold,
            min(units, self.setup.chip.sms),
            *(writable(x, self.places.key) for x in (key_grad, value_grad)),
            *(self.segments, self.tokens, fold, section),
            *(units, tickets, *targets, self.shape, constants(tile)),
        )
        results = (Aligned.of(sums), self.query_target)
        self._launch_on_rows(rows.attention_backward_end, None, results, tile.width)
        return self._results(key_grad, value_grad)

    def _begin(
        self,
        lse_grad: torch.Tensor | None,
        sums: Aligned | None,
        tickets: Address | None,
        width: int,
    ) -> None:
        out = readable(self.forward.out, self.places.query)
        given = (out, Address.of(self.forward.lse), Address.of(lse_grad), sums, tickets)
        detail = (traits(out), lse_grad is None, width)
        self._launch_on_rows(rows.attention_backward_begin, detail, given, width)

    def _divide_keys(self, tile_keys: int) -> tuple[torch.Tensor, torch.Tensor, int, int, int]:
        """Room for the gradients of keys and values, the number of units, fold and section."""
        key, value, longest = self.forward.key, self.forward.value, self.forward.max_query_len
        key_rows = key.shape[0]
        fold = tiles.choose_fold(self.geometry, self.setup.chip, key_rows // tile_keys, longest)
        folds = self.heads // fold
        return (
            key.new_empty(key_rows, folds, key.shape[2]),
            value.new_empty(key_rows, folds, value.shape[2]),
            count_units(key_rows, self.segments, tile_keys, folds),
            fold,
            tiles.choose_section(self.geometry, fold, longest),
        )

    def _results(self, key_grad: torch.Tensor, value_grad: torch.Tensor) -> Gradients:
        groups = (self.geometry.kv_heads, key_grad.shape[1] // self.geometry.kv_heads)
        if groups[1] > 1:
            key_grad, value_grad = (x.unflatten(1, groups).sum(2) for x in (key_grad, value_grad))
        return Gradients(self.query_grad, key_grad, value_grad, self.delta)

    def _launch_on_rows(self, kernel: Any, detail: Any, tensors: tuple, width: int) -> None:
        units = count_units(self.tokens, self.segments, rows.ROWS.value, self.heads)
        self._launch(kernel, detail, units, *tensors, self.segments, self.tokens, self.shape, width)

    def _launch(self, kernel: Any, detail: Any, units: int, *more: Any, **options: Any) -> None:
        self.setup.launch(kernel, (self.variant, detail), units, self.layer, *more, **options)
