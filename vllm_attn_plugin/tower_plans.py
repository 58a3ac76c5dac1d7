"""Plans for the layers of a tower, which has no metadata builder to make one for all of them."""

from collections import deque
from typing import Any, NamedTuple

import torch

from unified_attn.problem import Batch, Geometry
from unified_attn.providers import Provider


class Layout(NamedTuple):
    """With the offsets, all that a plan depends on."""

    provider: Provider
    geometry: Geometry
    rows: int
    query_len: int
    kv_len: int


class Recent(NamedTuple):
    layout: Layout
    offsets: torch.Tensor | None
    plan: Any
    layers: set[int]  # That have used it.


# Two, as layers may attend within windows and to whole images in turn.
recent: deque[Recent] = deque(maxlen=2)


def plan(layout: Layout, offsets: torch.Tensor | None, longest: Any, device: torch.device) -> Any:
    """`offsets` count through all rows. Without them, each row is a sequence."""
    provider, geometry, rows, query_len, kv_len = layout
    tokens = rows * query_len
    if offsets is None:
        starts = _evenly_spaced(rows, query_len, device)
        kv_starts = starts if kv_len == query_len else _evenly_spaced(rows, kv_len, device)
        batch = Batch(starts, kv_starts, False, rows, tokens, query_len, kv_len, query_len)
    else:
        starts = offsets.to(device, torch.int32, non_blocking=True).contiguous()
        # It is only a hint, not worth waiting for the device. Some models pass 0.
        hint = int(longest) if longest is not None and longest.is_cpu else 0
        sequences, bound = len(starts) - 1, hint or tokens
        batch = Batch(starts, starts, False, sequences, tokens, bound, bound)
    return provider.plan(geometry, batch)


def shared_plan(
    layer: int, layout: Layout, offsets: torch.Tensor | None, longest: Any, device: torch.device
) -> Any:
    """The plan that an earlier layer made in this pass through the tower, or a new one."""
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        return plan(layout, offsets, longest, device)  # A graph must hold its own planning.
    for earlier in recent:
        if earlier.offsets is offsets and earlier.layout == layout:
            # A layer that comes again begins a new pass, for which the buffer may be refilled.
            if layer not in earlier.layers:
                earlier.layers.add(layer)
                return earlier.plan
            recent.clear()
            break
    recent.append(Recent(layout, offsets, plan(layout, offsets, longest, device), {layer}))
    return recent[-1].plan


def _evenly_spaced(rows: int, length: int, device: torch.device) -> torch.Tensor:
    return torch.arange(0, (rows + 1) * length, length, dtype=torch.int32, device=device)
