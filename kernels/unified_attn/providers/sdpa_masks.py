"""Cut a sequence into dense calls, each with the cheapest mask that is exact."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch

from unified_attn import reference
from unified_attn.problem import Geometry
from unified_attn.providers.sdpa_calls import Mask

# Queries that need a mask go in chunks, so that it has at most this many elements.
MASK_ELEMENTS = 1 << 24
# `causal_lower_right` reserves 8 bytes of host memory for each element, though it touches none.
LOWER_RIGHT_ELEMENTS = 1 << 28


class Sequence(NamedTuple):
    """One sequence, as the host knows it."""

    rows: range  # Of the queries.
    kv_len: int
    keys: int | torch.Tensor  # The first row of the packed keys, or the pages.
    causal: bool
    prefix_len: int
    spans: torch.Tensor | None  # On the host, for these queries.

    def indices(self, positions: range) -> slice:
        """Which of the queries have these positions."""
        cached = self.kv_len - len(self.rows)
        return slice(positions.start - cached, positions.stop - cached)


class Chunk(NamedTuple):
    positions: range  # Of the queries.
    keys: list[range]  # Those that any of them sees. The others may be evicted, and hold NaN.
    mask: Mask | None  # None if it takes a tensor.


def chunks(
    geometry: Geometry, sequence: Sequence, by_hand: bool, has_lower_right: bool
) -> Iterator[Chunk]:
    """Queries that see no key are left out."""
    queries, kv_len = len(sequence.rows), sequence.kv_len
    behind = geometry.window or queries + kv_len
    ahead = 1 if sequence.causal else behind
    positions = range(max(kv_len - queries, 1 - ahead), kv_len) if kv_len else range(0)

    mask, size = None, 0
    if not (by_hand or geometry.window or sequence.spans is not None):
        if not sequence.causal or len(positions) == 1:
            mask, size = Mask.NONE, len(positions)
        elif len(positions) == kv_len:
            mask, size = Mask.TRIANGLE, len(positions)
        elif has_lower_right:
            mask, size = Mask.LOWER_RIGHT, LOWER_RIGHT_ELEMENTS // max(kv_len, 1)
    if mask is None:
        pairs = MASK_ELEMENTS // (geometry.query_heads if by_hand else 1)
        side = math.isqrt(pairs)
        reach = kv_len if geometry.spans else sequence.prefix_len + behind + side + ahead
        size = min(side, pairs // max(min(reach, kv_len), 1))

    size = max(size, 1)
    for first in positions[::size]:
        chunk = range(first, min(first + size, kv_len))
        start, stop = first - behind + 1, chunk[-1] + ahead
        if sequence.spans is not None:
            spans = sequence.spans[sequence.indices(chunk)]
            for span_start, span_stop in spans[spans[:, 1] > 0].unique(dim=0).tolist():
                start = start if geometry.clamped_spans else min(start, span_start)
                stop = max(stop, span_stop)
        start = max(start, 0)
        keys = [range(min(sequence.prefix_len, start)), range(start, min(stop, kv_len))]
        yield Chunk(chunk, [run for run in keys if run], mask)


def visible(
    geometry: Geometry, sequence: Sequence, chunk: Chunk, device: torch.device
) -> tuple[torch.Tensor, torch.Tensor]:
    """[queries, keys]: which keys each query sees, and how far they lie behind it."""
    keys = arange(chunk.keys, device)
    behind = arange([chunk.positions], device)[:, None] - keys
    seen = reference.visible(behind, sequence.causal, geometry.window)
    if sequence.prefix_len:
        seen |= (keys < sequence.prefix_len) & (behind >= 0)
    if sequence.spans is not None:
        spans = sequence.spans[sequence.indices(chunk.positions)].to(device)
        in_span = (keys >= spans[:, :1]) & (keys < spans[:, 1:])
        clamped = geometry.clamped_spans and geometry.window
        seen |= in_span & (behind < clamped) if clamped else in_span
    return seen, behind


def arange(runs: list[range], device: torch.device) -> torch.Tensor:
    return torch.cat(
        [torch.arange(run.start, run.stop, dtype=torch.int32, device=device) for run in runs]
    )
