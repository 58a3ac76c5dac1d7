"""Dense attention, a sequence at a time: PyTorch's on a CPU, FusedSDPA on Gaudi. No Triton."""

import math
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import torch

from unified_attn import reference
from unified_attn.problem import (
    NO_EXTRAS,
    Batch,
    Cache,
    Extras,
    Geometry,
    Pages,
    Scoring,
    check_tensors,
)
from unified_attn.providers.sdpa_calls import CALL_FOR_DEVICE, Mask

NAME = "sdpa"
# Queries that need a mask go in chunks, so that it has at most this many elements.
MASK_ELEMENTS = 1 << 22


class Sequence(NamedTuple):
    queries: range
    keys: range  # Rows of the packed keys, or positions in `pages`.
    pages: torch.Tensor | None


class Plan(NamedTuple):
    geometry: Geometry
    batch: Batch
    sequences: list[Sequence]


def prepare(geometry: Geometry, scoring: Scoring, device: torch.device) -> None:
    missing = {
        f"a {device.type} device": device.type not in CALL_FOR_DEVICE,
        "an fp8 KV cache": geometry.fp8,
        "soft caps": bool(scoring.softcap),
        "attention sinks": scoring.sinks is not None,
    }
    for feature, needed in missing.items():
        if needed:
            raise ValueError(f"The sdpa provider does not support {feature}; triton does.")


def reserve(geometry: Geometry, device: torch.device, sequences: int, tokens: int) -> None:
    """A plan lives on the host, so it needs no storage."""


def plan(geometry: Geometry, batch: Batch, storage: None = None) -> Plan:
    queries = _ranges(batch.query_starts[: batch.sequences + 1])
    if isinstance(batch.keys, Pages):
        keys = [range(length) for length in batch.keys.kv_lens.tolist()]
        sequences = list(map(Sequence, queries, keys, batch.keys.table))
    else:
        keys = _ranges(batch.keys[: batch.sequences + 1])
        sequences = [Sequence(*spans, None) for spans in zip(queries, keys, strict=True)]
    return Plan(geometry, batch, sequences)


def store(geometry: Geometry, key: torch.Tensor, value: torch.Tensor, cache: Cache) -> None:
    assert cache.slots is not None
    (tokens,) = torch.nonzero(cache.slots >= 0, as_tuple=True)
    slots, page_size = cache.slots[tokens], cache.pages.shape[2]
    cache.pages[slots // page_size, :, slots % page_size] = torch.cat(
        [key[tokens], value[tokens]], dim=-1
    )


def attend(
    plan: Plan,
    query: torch.Tensor,
    key: torch.Tensor | None,
    value: torch.Tensor | None,
    out: torch.Tensor,
    scoring: Scoring,
    cache: Cache | None = None,
    extras: Extras = NO_EXTRAS,
) -> None:
    geometry = plan.geometry
    check_tensors(geometry, plan.batch, query, key, value, out, scoring, cache, extras)
    prepare(geometry, scoring, query.device)
    if cache is not None and key is not None and value is not None:
        store(geometry, key, value, cache)
    out.zero_()
    for sequence in plan.sequences:
        for positions, wanted in _chunks(plan, sequence, scoring):
            first = sequence.queries.stop - len(sequence.keys) + positions.start
            rows = slice(first, first + len(positions))
            keys, values = _gather(geometry, sequence, wanted, key, value, cache)
            q, k, v = (x.transpose(0, 1)[None] for x in (query[rows], keys, values))
            mask = _mask(plan, positions, wanted, scoring, q)
            result = CALL_FOR_DEVICE[q.device.type](q, k, v, mask, scoring.scale)
            out[rows] = result[0].transpose(0, 1)


def warm_up(plan: Plan, *arguments: object) -> None:
    """There is nothing to compile."""


def _ranges(starts: torch.Tensor) -> list[range]:
    return [range(*bounds) for bounds in pairwise(starts.tolist())]


def _is_plain(plan: Plan, scoring: Scoring) -> bool:
    return plan.geometry.window is None and scoring.alibi_slopes is None


def _chunks(plan: Plan, sequence: Sequence, scoring: Scoring) -> Iterator[tuple[range, range]]:
    """Positions of the queries of each call, and of the keys that any of them sees.

    Queries that see no key are left out. So are keys behind the window, which may hold NaN.
    """
    queries, keys = len(sequence.queries), len(sequence.keys)
    behind = plan.geometry.window or queries + keys
    ahead = 1 if plan.batch.causal else behind
    positions = range(max(keys - queries, 1 - ahead), keys) if keys else range(0)
    size = len(positions)
    if not _is_plain(plan, scoring) or (plan.batch.causal and queries < keys):
        heads = 1 if scoring.alibi_slopes is None else plan.geometry.query_heads
        size = MASK_ELEMENTS // (heads * max(keys, 1))
    size = max(size, 1)
    for first in positions[::size]:
        chunk = range(first, min(first + size, keys))
        yield chunk, range(max(first - behind + 1, 0), min(chunk[-1] + ahead, keys))


def _mask(
    plan: Plan, positions: range, keys: range, scoring: Scoring, q: torch.Tensor
) -> Mask | torch.Tensor:
    causal = plan.batch.causal
    if _is_plain(plan, scoring):
        if not causal or len(positions) == 1:
            return Mask.NONE
        if positions == keys:
            return Mask.TRIANGLE
    behind = _indices(positions, q.device)[:, None] - _indices(keys, q.device)
    bias = q.new_zeros(1, 1, 1)
    if scoring.alibi_slopes is not None:
        bias = reference.alibi_bias(behind, scoring.alibi_slopes, scoring.alibi_sqrt).to(q.dtype)
    return torch.where(reference.visible(behind, causal, plan.geometry.window), bias, -math.inf)[
        None
    ]


def _indices(span: range, device: torch.device) -> torch.Tensor:
    return torch.arange(span.start, span.stop, device=device)


def _gather(
    geometry: Geometry,
    sequence: Sequence,
    wanted: range,
    key: torch.Tensor | None,
    value: torch.Tensor | None,
    cache: Cache | None,
) -> tuple[torch.Tensor, torch.Tensor]:
    if cache is None:
        assert key is not None and value is not None
        rows = slice(sequence.keys.start + wanted.start, sequence.keys.start + wanted.stop)
        return key[rows], value[rows]
    assert sequence.pages is not None
    page_size, positions = cache.pages.shape[2], _indices(wanted, cache.pages.device)
    held = cache.pages[sequence.pages[positions // page_size], :, positions % page_size]
    return held[..., : geometry.key_size], held[..., geometry.key_size :]
