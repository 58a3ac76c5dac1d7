"""Transformers' mask function, for a mask that is described rather than built."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from transformers import masking_utils

from vllm_attn_plugin.transformers.lazy_mask import LazyMask
from vllm_attn_plugin.transformers.visibility import Packing, Padding, Visibility


def describe_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    mask_function: Callable = masking_utils.causal_mask_function,
    attention_mask: Tensor | None = None,
    dtype: torch.dtype = torch.float32,
    use_vmap: bool = False,
    device: torch.device | str = "cpu",
    sharded: bool = False,
    **_: Any,
) -> Tensor:
    real = masking_utils.prepare_padding_mask(attention_mask, kv_length, kv_offset)
    padding = Padding.of(
        None if real is None else real[:, kv_offset : kv_offset + kv_length].bool()
    )
    visibility = Visibility(batch_size, q_length, kv_length, torch.device(device), padding=padding)
    known = _recognise(mask_function)
    # A static cache has keys after the queries. It counts them in a tensor that layers advance.
    lead = q_offset - kv_offset
    aligned = not isinstance(lead, Tensor) and lead == kv_length - q_length
    if known is not None and (aligned or not known):
        visibility = visibility.but(**known)
    else:
        first_query: Any = q_offset.clone() if isinstance(q_offset, Tensor) else q_offset
        rule = masking_utils.add_offsets_to_mask_function(mask_function, first_query, kv_offset)
        visibility = visibility.but(rule=rule, use_vmap=use_vmap, if_aligned=known)

    if torch.compiler.is_compiling():  # The compiler drops a mask that nothing reads.
        mask: Any = visibility.additive(dtype)
        mask.visibility = visibility
        return mask
    if visibility.documents is not None:
        firsts = visibility.documents.diff(prepend=visibility.documents[:, :1]) != 0
        visibility = visibility.but(documents=None, packing=Packing.from_firsts(firsts))
    return LazyMask(visibility, sharded, torch.empty((), dtype=dtype, device=device))


def _recognise(mask_function: Callable) -> dict[str, Any] | None:
    """The fields of a `Visibility` that say the same, if it is made of transformers' own parts."""
    fields: dict[str, Any] = {}
    parts = list(_conjuncts(mask_function))
    causal = any(name == "causal_mask_function" for name, _ in parts)
    for name, held in parts:
        if name == "causal_mask_function":
            fields["causal"] = True
        elif name == "sliding_window_overlay" and causal and "window" not in fields:
            fields["window"] = held["sliding_window"]
        elif name == "sliding_window_bidirectional_overlay" and "window" not in fields:
            fields["window"] = held["sliding_window"] + 1
        elif name == "packed_sequence_mask_function" and "documents" not in fields:
            fields["documents"] = held["packed_sequence_mask"]
        elif name != "bidirectional_mask_function":
            return None
    return fields


def _conjuncts(function: Any) -> Iterator[tuple[str | None, dict[str, Any]]]:
    """The name of the maker of each part, and the variables that it closes over."""
    if getattr(function, "__module__", None) != masking_utils.__name__:
        yield None, {}
        return
    name = function.__code__.co_qualname.partition(".")[0]
    cells = [cell.cell_contents for cell in function.__closure__ or ()]
    held = dict(zip(function.__code__.co_freevars, cells, strict=True))
    if name == "and_masks":
        for part in held["mask_functions"]:
            yield from _conjuncts(part)
    elif name == "remap_positions_for_packed_sequence":  # Distances within a document stay.
        yield from _conjuncts(held["mask_function"])
    else:
        yield name, held
