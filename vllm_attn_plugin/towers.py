"""Image and audio towers. `--attention-backend` does not reach them, so we replace their layer."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.model_executor.custom_op import CustomOp, maybe_get_oot_by_class
from vllm.model_executor.layers.attention.mm_encoder_attention import MMEncoderAttention
from vllm.model_executor.models.vision import get_multimodal_config
from vllm.model_executor.models.whisper import WhisperEncoderAttention

from unified_attn.problem import Geometry, Scoring
from unified_attn.providers import Provider, choice
from vllm_attn_plugin import BACKEND_NAME, options, tower_plans
from vllm_attn_plugin.layer import current_device

warm: set[tuple[Provider, Geometry]] = set()


def geometry_of(heads: int, kv_heads: int, size: int, dtype: torch.dtype) -> Geometry:
    return Geometry(heads, kv_heads, size, size, dtype, invariant=envs.VLLM_BATCH_INVARIANT)


@cache
def kernels_for(
    choice_name: str,
    shape: tuple[int, int, int],
    dtype: torch.dtype,
    scale: float,
    device: torch.device,
) -> tuple[Provider, Geometry]:
    geometry = geometry_of(*shape, dtype)
    return choice.choose(choice_name, "vision", geometry, Scoring(scale), device).provider, geometry


def attend(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    cu_seqlens: torch.Tensor | None,
    max_seqlen: torch.Tensor | None,
    rows: int,
    scale: float,
    choice_name: str,
    layer: int = 0,
) -> torch.Tensor:
    """[tokens, heads, size], in `rows` of equal length. `layer` tells the callers apart."""
    (tokens, heads, size), (kv_tokens, kv_heads, _), device = query.shape, key.shape, query.device
    kernels = kernels_for(choice_name, (heads, kv_heads, size), query.dtype, scale, device)
    layout = tower_plans.Layout(*kernels, rows, tokens // rows, kv_tokens // rows)
    plan = tower_plans.shared_plan(layer, layout, cu_seqlens, max_seqlen, device)
    out = query.new_empty(query.shape)
    if kernels not in warm:
        warm.add(kernels)
        layout.provider.warm_up(plan, query, key, value, out, Scoring(scale))
    layout.provider.attend(plan, query, key, value, out, Scoring(scale))
    return out


# torch.compile must not trace the launches. Eager calls skip the op, which costs host time.
attend_op = torch.library.custom_op("unified_attn::tower_attention", attend, mutates_args=())
attend_op.register_fake(lambda query, *_: query.new_empty(query.shape))


class UnifiedTowerAttention(MMEncoderAttention):
    """The parent, unchanged, unless our backend is selected."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        config = get_current_vllm_config()
        backend = config.attention_config.backend
        if backend is None or backend.name != BACKEND_NAME:
            return
        multimodal = get_multimodal_config()
        if self.fp8_enabled or (multimodal and multimodal.mm_encoder_attn_backend):
            if options.requested(config, "vision") != "auto":
                raise ValueError(
                    "Both --additional-config and the --mm-encoder-attn options choose kernels "
                    "for the vision tower. Keep one of them."
                )
            options.announce("vision", f"vLLM's {self.attn_backend.name}, as requested")
            return
        geometry = geometry_of(self.num_heads, self.num_kv_heads, self.head_size, self.dtype)
        scoring, device = Scoring(self.scale), current_device()
        self.provider = options.provider_for(config, "vision", geometry, scoring, device)
        self.choice_name = options.requested(config, "vision")
        self._forward_method: Callable[..., torch.Tensor] = self.forward_unified

    def forward_unified(
        self,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        cu_seqlens: torch.Tensor | None = None,
        max_seqlen: torch.Tensor | None = None,
        sequence_lengths: torch.Tensor | None = None,  # Says nothing that `cu_seqlens` does not.
    ) -> torch.Tensor:
        if not query.numel():
            return torch.empty_like(query)
        q = query.reshape(-1, self.num_heads, self.head_size)
        k = key.reshape(-1, self.num_kv_heads, self.head_size)
        v = value.reshape(-1, self.num_kv_heads, self.head_size)
        longest = max_seqlen if isinstance(max_seqlen, torch.Tensor) else None
        arguments = (q, k, v, cu_seqlens, longest, query.shape[0], self.scale, self.choice_name)
        if torch.compiler.is_compiling():  # All layers share the compiled code.
            return attend_op(*arguments).view(query.shape)
        return attend(*arguments, id(self)).view(query.shape)


class UnifiedWhisperTowerAttention(WhisperEncoderAttention, UnifiedTowerAttention):
    """vLLM replaces layers by exact class name, so Whisper's needs a twin of its own."""


@cache
def register() -> None:
    for stock, ours in (
        (MMEncoderAttention, UnifiedTowerAttention),
        (WhisperEncoderAttention, UnifiedWhisperTowerAttention),
    ):
        if maybe_get_oot_by_class(stock) is stock:  # Another plugin may have been first.
            CustomOp.register_oot(ours, name=stock.__name__)
            # The name under which users enable and disable the op.
            ours.name = stock.name  # type: ignore[attr-defined]
