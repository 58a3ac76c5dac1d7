"""One call of transformers' attention interface, and attention by plain matrix products."""

import copy
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

Result = tuple[Tensor, Tensor | None]  # [batch, queries, heads, size], and perhaps the weights


class Call(NamedTuple):
    module: nn.Module
    query: Tensor  # [batch, heads, tokens, size]
    key: Tensor
    value: Tensor
    options: dict[str, Any]  # The keywords, without those that say what is visible.

    @property
    def features(self) -> set[str]:
        """The keywords that change the result, and that not every implementation honours."""
        tensors = (
            name for name in ("position_bias", "s_aux") if self.options.get(name) is not None
        )
        numbers = ("dropout", "softcap", "output_attentions")
        return {*tensors, *(name for name in numbers if self.options.get(name))}

    def seeing(self, **attributes: Any) -> "Call":
        """For implementations that read from the module what is no longer true of this call."""
        module = copy.copy(self.module)
        vars(module).update(attributes)
        return self._replace(module=module)

    def to(self, function: Any, mask: Any, **more: Any) -> Result:
        return function(self.module, self.query, self.key, self.value, mask, **self.options, **more)


def eager_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    scaling: float | None = None,
    dropout: float = 0.0,
    softcap: float | None = None,
    position_bias: Tensor | None = None,
    s_aux: Tensor | None = None,
    **_: Any,
) -> Result:
    """Transformers registers none: each model has its own, with only the features that it needs."""
    key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], dim=1) for x in (key, value))
    logits = query @ key.mT * (query.shape[3] ** -0.5 if scaling is None else scaling)
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    if softcap:
        logits = softcap * torch.tanh(logits / softcap)
    if position_bias is not None:
        logits = logits + position_bias
    if attention_mask is not None and attention_mask.dtype == torch.bool:
        logits = logits.masked_fill(~attention_mask, torch.finfo(logits.dtype).min)
    elif attention_mask is not None:
        logits = logits + attention_mask
    if s_aux is not None:
        logits = torch.cat([logits, s_aux.view(-1, 1, 1).expand(*logits.shape[:3], 1)], dim=-1)
    weights = logits.softmax(-1)[..., : key.shape[2]].to(value.dtype)
    weights = nn.functional.dropout(weights, dropout)
    return (weights @ value).transpose(1, 2).contiguous(), weights
