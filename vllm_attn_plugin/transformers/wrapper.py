"""The attention function that transformers calls, and how it is registered."""

from functools import partial
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from vllm_attn_plugin.transformers import implementations
from vllm_attn_plugin.transformers.call import Call, Result
from vllm_attn_plugin.transformers.lazy_mask import LazyMask
from vllm_attn_plugin.transformers.masks import describe_mask
from vllm_attn_plugin.transformers.packing import take_offsets, with_packing
from vllm_attn_plugin.transformers.sequence_parallel import attend_across
from vllm_attn_plugin.transformers.visibility import Visibility

OURS = "unified_attn"
# Towers pass their boundaries only to an implementation with "flash" in its name.
WITH_BOUNDARIES = "_as_flash"
# Sparse and paged attention, which some models leave to any implementation they do not know.
REFUSED = ("indices", "block_indices", "block_table")


def register(name: str, inner: str = OURS, *, group: dist.ProcessGroup | None = None) -> str:
    """Register the wrapper as an `attn_implementation`, and return its name.

    Args:
        inner: What attends under it: "unified_attn", "triton" (our kernels even for the smallest
            calls), "sdpa", "eager", or any other name that transformers knows.
        group: The ranks over which sequences are split, for Ulysses sequence parallelism.
    """
    taken = AttentionInterface().get(name)
    if name == "eager" or (taken is not None and not isinstance(taken, Wrapper)):
        raise ValueError(f"{name!r} is taken. Choose a new name, and pass {name!r} as `inner`.")
    if "flash" in name or "/" in name:
        raise ValueError(f'transformers would load a library for {name!r}; avoid "flash" and "/".')
    if group is not None and not isinstance(group, dist.ProcessGroup):
        raise ValueError(f"group must be a process group that holds this rank, not {group!r}.")
    wrapper = Wrapper(implementations.named(inner), group)
    for alias in (name, name + WITH_BOUNDARIES):
        AttentionInterface.register(alias, wrapper)
        AttentionMaskInterface.register(alias, partial(describe_mask, sharded=group is not None))
    return name


def pass_boundaries(tower: Any) -> None:
    """Have a tower such as Qwen2.5-VL's attend to all its windows in one call, not one by one."""
    name = tower.config._attn_implementation
    if not isinstance(AttentionInterface().get(name), Wrapper):
        raise ValueError(f'This tower runs {name!r}. Load it with attn_implementation="{OURS}".')
    tower.config._attn_implementation = name.removesuffix(WITH_BOUNDARIES) + WITH_BOUNDARIES


def skip_sequence_parallel(module: nn.Module) -> None:
    """Every rank gives the layers in `module` a whole sequence, so they need no exchange."""
    for layer in module.modules():
        layer.skips_sequence_parallel = True  # type: ignore[assignment]


class Wrapper:
    def __init__(
        self, inner: implementations.Implementation, group: dist.ProcessGroup | None
    ) -> None:
        self.inner, self.group = inner, group

    def __call__(
        self,
        module: nn.Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Any = None,
        **keywords: Any,
    ) -> Result:
        for name in REFUSED:
            if keywords.get(name) is not None:
                raise ValueError(
                    f'{OURS} does not support `{name}`. Use attn_implementation="sdpa".'
                )
        if keywords.get("sinks") is not None:
            keywords["s_aux"] = keywords.pop("sinks")
        given, positions = take_offsets(keywords, query), keywords.pop("position_ids", None)
        call = Call(module, query, key, value, keywords)
        sharded = self.group is not None and not getattr(module, "skips_sequence_parallel", False)
        mask = _read_mask(call, attention_mask, sharded, packed=given is not None)
        if sharded:
            assert self.group is not None
            return attend_across(self.group, call, mask, given, positions, self._attend)
        if isinstance(mask, Visibility):
            mask = with_packing(mask, given, positions)
        return self._attend(call, mask)

    def _attend(self, call: Call, mask: Any) -> Result:
        if isinstance(mask, Visibility):
            return self.inner.attend(call, mask)
        return self.inner.attend_with(call, mask)


def _read_mask(call: Call, mask: Any, sharded: bool, packed: bool) -> Any:
    """A `Visibility`, or the caller's own mask. It takes over the keywords that say the same."""
    causal, window = call.options.pop("is_causal", None), call.options.pop("sliding_window", None)
    sizes = (call.query.shape[0], call.query.shape[2], call.key.shape[2], call.query.device)
    if mask is None:
        causal = getattr(call.module, "is_causal", True) if causal is None else causal
        if window is not None and not isinstance(window, int):
            raise ValueError(f"sliding_window must be one number of tokens, not {window!r}.")
        return Visibility(*sizes, causal=bool(causal), window=window)
    seen = getattr(mask, "visibility", None)
    if seen is None and len(mask.shape) != 4:
        raise ValueError(
            f"The attention mask is {list(mask.shape)}. Pass a 4-D one, or one that the model "
            "makes with transformers' create_causal_mask or create_bidirectional_mask."
        )
    if seen is None:
        return mask
    if seen.device != call.query.device and seen.is_regular:
        seen = seen.on(call.query.device)
    lazy = isinstance(mask, LazyMask)
    fits = sharded or (seen.batch, seen.queries, seen.keys, seen.device) == sizes
    if fits and not (
        lazy and mask.built is not None
    ):  # The model may have changed a mask that it built.
        return seen
    if packed and seen.packing is None:
        raise ValueError(
            "This model computes with its own attention mask, which knows nothing of "
            "cu_seq_lens_q. Pass position_ids that start anew, and use_cache=False."
        )
    return mask.build() if lazy else mask
