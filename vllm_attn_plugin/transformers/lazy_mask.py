"""A mask that costs nothing unless a model computes with it."""

from typing import Any, Self

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from vllm_attn_plugin.transformers.visibility import Visibility

# accelerate, FSDP and checkpointing do these to whatever a layer is given.
HARMLESS = (torch.ops.aten.to, torch.ops.aten._to_copy, torch.ops.aten.detach)


class LazyMask(Tensor):
    """The additive [batch, 1, queries, keys] mask of eager attention.

    Most models just pass it on, and the wrapper reads its `visibility`. Any operation on it builds
    the real tensor, and gives a real one.
    """

    visibility: Visibility
    sharded: bool
    built: Tensor | None

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, visibility: Visibility, sharded: bool, like: Tensor) -> Self:
        shape = (visibility.batch, 1, visibility.queries, visibility.keys)
        # It is not contiguous, so `generate` builds the masks that it hands to a compiled model.
        mask = Tensor._make_wrapper_subclass(
            cls, shape, strides=(0,) * 4, dtype=like.dtype, device=like.device
        )
        mask.visibility, mask.sharded, mask.built = visibility, sharded, None
        return mask

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        own, kwargs = args[0], kwargs or {}
        if func.overloadpacket in HARMLESS and isinstance(own, cls) and own.built is None:
            like = func(torch.empty((), dtype=own.dtype, device=own.device), *args[1:], **kwargs)
            if like.is_floating_point():
                return cls(own.visibility, own.sharded, like)
        args, kwargs = tree_map_only(cls, cls.build, (args, kwargs))
        return func(*args, **kwargs)

    def build(self) -> Tensor:
        if self.sharded:
            raise ValueError(
                "This model computes with its attention mask outside the attention function, so "
                "under sequence parallelism it would attend over one shard only."
            )
        if self.built is None:
            self.built = self.visibility.additive(self.dtype).to(self.device).contiguous()
        return self.built
