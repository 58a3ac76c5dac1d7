"""Which keys each query of a call may see, in whichever form an implementation needs."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only
from transformers import masking_utils

from vllm_attn_plugin.functional import checks, on_host

# Transformers' form of a mask: whether (batch, head, query, key) is seen, on index tensors.
Rule = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]


class Packing(NamedTuple):
    """Where sequences begin, among the rows of a batch laid end to end."""

    cu_seq_lens_q: Tensor
    cu_seq_lens_k: Tensor
    max_length_q: int | None
    max_length_k: int | None

    @classmethod
    def from_firsts(cls, firsts: Tensor) -> Self | None:
        """From a [batch, tokens] mask of first tokens. None if each row is one sequence."""
        inner = firsts.clone()
        inner[:, 0] = True
        starts = inner.flatten().nonzero()[:, 0].tolist()
        if len(starts) == len(firsts):
            return None
        offsets = [*starts, firsts.numel()]
        tensor = torch.tensor(offsets, dtype=torch.int32, device=firsts.device)
        longest = max(on_host.differences(offsets))
        return cls(tensor, tensor, longest, longest)


class Padding(NamedTuple):
    mask: Tensor  # bool [batch, keys], true for real ones
    side: str | None  # None if it lies elsewhere, or if the host has not looked.

    @classmethod
    def of(cls, mask: Tensor | None) -> Self | None:
        """None if there is none. Outside torch.compile this waits for the device, once."""
        if mask is None:
            return None
        if torch.compiler.is_compiling():
            return cls(mask, None)
        before, after = mask[:, :-1], mask[:, 1:]
        shapes = [mask.all(), (before >= after).all(), (before <= after).all()]
        unpadded, right, left = torch.stack(shapes).tolist()
        return None if unpadded else cls(mask, "right" if right else "left" if left else None)


@dataclass(eq=False)
class Visibility:
    """The queries of a sequence are its last tokens. A key must pass every field to be seen."""

    batch: int
    queries: int
    keys: int
    device: torch.device
    causal: bool = False
    window: int | None = None  # A query sees keys less than this far from its own.
    padding: Padding | None = None
    packing: Packing | None = None
    documents: Tensor | None = None  # [batch, tokens]: packing as transformers finds it, by ids
    rule: Rule | None = None  # A mask that is none of the above,
    use_vmap: bool = False  # and whether it needs vmap to be evaluated.
    # The fields that would replace the rule, if only the queries were the last tokens.
    if_aligned: dict[str, Any] | None = None
    # All layers of a forward pass share one visibility, and so whatever is made from it.
    made: dict[Any, Any] = field(default_factory=dict)

    def but(self, **changes: Any) -> "Visibility":
        return replace(self, made={}, **changes)

    def once(self, name: Any, make: Callable[[], Any]) -> Any:
        if torch.compiler.is_compiling():  # A checkpointed layer must have no side effects.
            return make()
        if name not in self.made:
            self.made[name] = make()
        return self.made[name]

    def on(self, device: torch.device) -> "Visibility":
        """For a model that is spread over devices. It must be regular."""
        padding, packing = tree_map_only(
            Tensor, lambda x: x.to(device), (self.padding, self.packing)
        )
        return self.once(device, lambda: self.but(device=device, padding=padding, packing=packing))

    @property
    def is_regular(self) -> bool:
        """Whether it is only lengths, and a causal mask or a window within each sequence."""
        if self.rule is not None or self.documents is not None:
            return False
        if self.padding is None:
            return True
        # A window counts the padding inside it.
        return self.packing is None and (self.window is None or self.padding.side is not None)

    @property
    def is_dense(self) -> bool:
        """Whether each row of the batch is one whole sequence."""
        return self.is_regular and self.padding is None and self.packing is None

    @property
    def is_flag(self) -> bool:
        """Whether `is_causal` says it all, even to those who align it top-left."""
        square = self.queries in (1, self.keys)
        return self.is_dense and self.window is None and (square or not self.causal)

    def sequences(self) -> list[tuple[slice, slice]]:
        """The queries and keys of each packed sequence. It raises if the offsets are unsound."""

        def read() -> list[tuple[slice, slice]]:
            assert self.packing is not None
            sides = []
            for side, offsets, bound, rows in (
                ("q", self.packing.cu_seq_lens_q, self.packing.max_length_q, self.queries),
                ("k", self.packing.cu_seq_lens_k, self.packing.max_length_k, self.keys),
            ):
                starts = on_host.read_offsets(f"cu_seq_lens_{side}", offsets, self.batch * rows)
                name = f"max_length_{side}"
                on_host.longest(name, on_host.differences(starts), checks.bound(name, bound))
                sides.append([slice(*ends) for ends in pairwise(starts)])
            return list(zip(*sides, strict=True))

        return self.once("sequences", read)

    def as_rule(self) -> Rule:
        """Everything but the padding."""
        if self.packing and not torch.compiler.is_compiling():
            self.sequences()
        query_owner, query_place = self._places(self.queries, 0)
        key_owner, key_place = self._places(self.keys, 1)
        causal, window, documents, rule = self.causal, self.window, self.documents, self.rule

        def seen(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            result = query_owner[batch, query] == key_owner[batch, key]
            behind = query_place[batch, query] - key_place[batch, key]
            if causal:
                result = result & (behind >= 0)
            if window:
                result = result & (behind.abs() < window)
            if documents is not None:
                result = result & (documents[batch, query] == documents[batch, key])
            return result if rule is None else result & rule(batch, head, query, key)

        return seen

    def built_by(self, builder: Callable[..., Any], dtype: torch.dtype) -> Any:
        """The mask that one of transformers' mask functions makes of this."""
        return self.once(
            (builder.__name__, dtype),
            lambda: builder(
                batch_size=self.batch,
                q_length=self.queries,
                kv_length=self.keys,
                mask_function=self.as_rule(),
                attention_mask=self.padding.mask if self.padding else None,
                allow_is_causal_skip=False,
                use_vmap=self.use_vmap,
                dtype=dtype,
                device=self.device,
            ),
        )

    def additive(self, dtype: torch.dtype) -> Tensor:
        return self.built_by(masking_utils.eager_mask, dtype)

    def _places(self, tokens: int, side: int) -> tuple[Tensor, Tensor]:
        """[batch, tokens] each: a token's sequence, and its place counted from that one's end."""
        rows = torch.arange(self.batch * tokens, device=self.device).view(self.batch, tokens)
        if self.packing is None:
            return rows // tokens, rows % tokens - tokens
        ends = self.packing[side][1:].long()  # type: ignore[index]
        owner = torch.searchsorted(ends, rows, right=True).clamp(max=len(ends) - 1)
        return owner, rows - ends[owner]
