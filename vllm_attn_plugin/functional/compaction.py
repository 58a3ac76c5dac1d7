"""Move the padding of each row to one side, and back, without knowing on the host where it is."""

from typing import Any

import torch
from torch import Tensor


class Permute(torch.autograd.Function):
    """Its gradient is gathered too. PyTorch's would be added up atomically, in zeroed memory."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, order: Tensor, inverse: Tensor) -> Tensor:
        ctx.save_for_backward(inverse)
        return _take(rows, order)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _take(grad, *ctx.saved_tensors), None, None


def _take(rows: Tensor, order: Tensor) -> Tensor:
    return rows.flatten(0, 1).index_select(0, order).view(rows.shape)


class Compaction:
    """For tensors that begin with the [batch, tokens] of `mask`. Real tokens keep their order."""

    def __init__(self, mask: Tensor, padding_side: str) -> None:
        real = mask.bool().byte()
        batch, tokens = real.shape
        places = torch.arange(batch * tokens, device=real.device)
        columns = real.sort(dim=1, descending=padding_side == "right", stable=True).indices
        self.order = (columns + places.view(batch, tokens)[:, :1]).flatten()
        self.inverse = torch.empty_like(places).scatter_(0, self.order, places)
        self.lens = real.sum(1, dtype=torch.int32)

    def gather(self, rows: Tensor) -> Tensor:
        return Permute.apply(rows, self.order, self.inverse)

    def restore(self, rows: Tensor) -> Tensor:
        return Permute.apply(rows, self.inverse, self.order)
