"""Find the packed sequences of a call: from its offsets, or from positions that start anew."""

from typing import Any

import torch
from torch import Tensor

from vllm_attn_plugin.functional import checks, on_host
from vllm_attn_plugin.transformers.visibility import Packing, Visibility


def with_packing(
    visibility: Visibility, given: Packing | None, positions: Tensor | None
) -> Visibility:
    source = positions if given is None else given.cu_seq_lens_q
    if source is None:
        return visibility
    if torch.compiler.is_compiling():  # It cannot take ids.
        return _refined(visibility, given, positions)
    # The entry keeps its tensors alive, so that their ids stay their own.
    name = ("packed", id(source), given and id(given.cu_seq_lens_k))
    made = visibility.once(name, lambda: (_refined(visibility, given, positions), source, given))
    return made[0]


def take_offsets(keywords: dict[str, Any], query: Tensor) -> Packing | None:
    """Removes them from the keywords."""
    cu_q, cu_k, max_q, max_k = [keywords.pop(name, None) for name in Packing._fields]
    if cu_q is None and cu_k is None:
        return None
    if cu_q is None or cu_k is None:
        raise ValueError("Packed input needs both cu_seq_lens_q and cu_seq_lens_k.")
    if query.shape[0] != 1:
        raise ValueError(f"Packed input has a batch of 1, not {query.shape[0]}.")
    return Packing(cu_q, cu_k, *(int(x) if isinstance(x, Tensor) else x for x in (max_q, max_k)))


def _refined(visibility: Visibility, given: Packing | None, positions: Tensor | None) -> Visibility:
    if given is not None:
        return visibility.but(packing=_checked(visibility, given), documents=None)
    # transformers looks for restarts itself only without a cache, and use_cache is the default.
    if not (
        visibility.is_dense and visibility.causal and 1 < visibility.queries == visibility.keys
    ):
        return visibility
    if positions is None or positions.dim() != 2 or positions.shape[1] != visibility.queries:
        return visibility
    firsts = (positions == positions.amin(1, keepdim=True)).expand(visibility.batch, -1)
    if torch.compiler.is_compiling():
        return visibility.but(documents=firsts.cumsum(1))
    return visibility.but(packing=Packing.from_firsts(firsts))


def _checked(visibility: Visibility, given: Packing) -> Packing:
    """On the right device, and with maximum lengths, so that no layer has to wait for them."""
    cu_q, cu_k = (x.to(visibility.device) for x in (given.cu_seq_lens_q, given.cu_seq_lens_k))
    cu_q = checks.integers(cu_q, "cu_seq_lens_q", cu_q)
    cu_k = checks.integers(cu_q, "cu_seq_lens_k", cu_k, cu_q.shape[0])
    if None not in given[2:] or torch.compiler.is_compiling():
        return Packing(cu_q, cu_k, given.max_length_q, given.max_length_k)
    queries = on_host.read_offsets("cu_seq_lens_q", cu_q, visibility.queries)
    keys = on_host.read_offsets("cu_seq_lens_k", cu_k, visibility.keys)
    return Packing(cu_q, cu_k, *(max(on_host.differences(x), default=0) for x in (queries, keys)))
