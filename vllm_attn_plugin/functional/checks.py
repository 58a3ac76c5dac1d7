"""What can be told about a call from shapes and types alone, and so also while compiling."""

import math
from typing import NamedTuple

import torch

from unified_attn.problem import DTYPES, HEAD_SIZES

MAX_ROWS = 2**29  # Tokens times heads. Kernels add up to two of these in 32 bits.
UNKNOWN = -1


class Options(NamedTuple):
    """The arguments of an operator that are not tensors."""

    layout: str  # "packed", "packed with a tail", or the side of the padding
    max_length_q: int  # Or UNKNOWN.
    max_length_k: int
    causal: bool
    window: int  # 0: none.
    scale: float
    softcap: float  # 0: none.
    provider: str
    keeps_lse: bool

    @property
    def padded_tail(self) -> bool:
        return self.layout == "packed with a tail"


def check_heads(query: torch.Tensor, kv_heads: int, sinks: torch.Tensor | None) -> None:
    heads, size = query.shape[-2:]
    if query.dtype not in DTYPES:
        raise ValueError(f"Attention takes float16, bfloat16 or float32, not {query.dtype}.")
    if not heads or not kv_heads or heads % kv_heads:
        raise ValueError(
            f"{heads} query heads cannot share {kv_heads} KV heads evenly. "
            "Tensors are [..., tokens, heads, size]."
        )
    if not 0 < size <= HEAD_SIZES[-1]:
        raise ValueError(f"A head holds 1 to {HEAD_SIZES[-1]} elements, not {size}.")
    if query.numel() // size >= MAX_ROWS:
        raise ValueError(f"Tokens times heads must stay below {MAX_ROWS}; split the batch.")
    if sinks is not None:
        check_device(query, "sinks", sinks)
        if sinks.shape != (heads,) or sinks.dtype not in DTYPES:
            raise ValueError(
                f"sinks must hold one float for each of the {heads} query heads, "
                f"but is {sinks.dtype} {list(sinks.shape)}."
            )


def check_keys(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> None:
    for name, tensor in (("key", key), ("value", value)):
        check_device(query, name, tensor)
        if tensor.dtype != query.dtype:
            raise ValueError(f"{name} is {tensor.dtype}, but query is {query.dtype}.")
    if (
        key.shape[:-1] != value.shape[:-1]
        or key.shape[:-3] != query.shape[:-3]
        or key.shape[-1] != query.shape[-1]
    ):
        raise ValueError(
            f"query {list(query.shape)}, key {list(key.shape)} and value {list(value.shape)} do "
            "not fit: key needs query's batch and head size, and value's tokens and heads."
        )
    if math.prod(key.shape[:-2]) * query.shape[-2] >= MAX_ROWS:
        raise ValueError(f"Keys times query heads must stay below {MAX_ROWS}; split the batch.")


def check_device(query: torch.Tensor, name: str, tensor: torch.Tensor) -> None:
    if not isinstance(tensor, torch.Tensor):
        raise ValueError(f"{name} must be a tensor, not {type(tensor).__name__}.")
    if tensor.device != query.device:
        raise ValueError(f"{name} is on {tensor.device}, but query is on {query.device}.")


def integers(
    query: torch.Tensor, name: str, tensor: torch.Tensor, count: int | None = None
) -> torch.Tensor:
    """A vector of offsets or lengths, as the kernels take it."""
    check_device(query, name, tensor)
    if tensor.dtype not in (torch.int32, torch.int64) or tensor.dim() != 1:
        raise ValueError(
            f"{name} must be a vector of int32 or int64, not {tensor.dtype} {list(tensor.shape)}."
        )
    if count is not None and tensor.shape[0] != count:
        raise ValueError(f"{name} needs {count} entries, but has {tensor.shape[0]}.")
    return narrowed(tensor).contiguous()


def narrowed(tensor: torch.Tensor) -> torch.Tensor:
    """As int32. What does not fit stays out of range, rather than wrap into it."""
    return tensor if tensor.dtype == torch.int32 else tensor.clamp(-1, 2**31 - 1).int()


def bound(name: str, length: int | None) -> int:
    if length is None:
        return UNKNOWN
    if isinstance(length, torch.Tensor) or length < 0:
        raise ValueError(f"{name} must be an int of at least 0, not {length!r}.")
    return length


def scoring(
    size: int, window: int | None, scale: float | None, softcap: float | None
) -> tuple[int, float, float]:
    """`window`, `scale` and `softcap` of the `Options`."""
    if window is not None and (not isinstance(window, int) or window < 1):
        raise ValueError(f"window counts tokens, the query's own included; it cannot be {window}.")
    if scale is not None and not 0 < scale < math.inf:
        raise ValueError(f"scale must be positive, not {scale}.")
    if softcap is not None and not 0 <= softcap < math.inf:
        raise ValueError(f"softcap must be positive, or None for no cap, not {softcap}.")
    return min(window or 0, MAX_ROWS), float(scale or size**-0.5), float(softcap or 0)


def autocast(tensor: torch.Tensor) -> torch.Tensor:
    """Under torch.autocast, attention runs in the lower precision, as PyTorch's does."""
    device = tensor.device.type
    if device != "meta" and torch.is_autocast_enabled(device):
        return tensor.to(torch.get_autocast_dtype(device))
    return tensor
