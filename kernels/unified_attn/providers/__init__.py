"""Ways to compute attention, behind one interface: plan once per batch, attend once per layer."""

from typing import Any, Protocol

import torch

from unified_attn.problem import NO_EXTRAS, Batch, Cache, Extras, Geometry, Scoring


class Provider(Protocol):
    """What each module of this package offers."""

    NAME: str

    def prepare(self, geometry: Geometry, scoring: Scoring, device: torch.device) -> None:
        """Claim the memory that layers share, or raise ValueError if this cannot run."""

    def reserve(self, geometry: Geometry, device: torch.device, sequences: int, tokens: int) -> Any:
        """Storage for plans of up to this size, at addresses that a CUDA graph can keep."""

    def plan(self, geometry: Geometry, batch: Batch, storage: Any = None) -> Any:
        """Everything about a batch that is the same for all layers."""

    def store(
        self, geometry: Geometry, key: torch.Tensor, value: torch.Tensor, cache: Cache
    ) -> None:
        """Write keys and values to `cache.slots`."""

    def attend(
        self,
        plan: Any,
        query: torch.Tensor,
        key: torch.Tensor | None,
        value: torch.Tensor | None,
        out: torch.Tensor,
        scoring: Scoring,
        cache: Cache | None = None,
        extras: Extras = NO_EXTRAS,
    ) -> None:
        """Fill `out`. With a cache, `key` and `value` are the queries' own, and are stored too."""

    def warm_up(self, plan: Any, *arguments: Any) -> None:
        """Compile all that `attend` could need for any batch, given these arguments of it."""
