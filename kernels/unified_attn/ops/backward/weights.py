"""From the scores of a tile to its weights, and from their gradients to the scores'."""

import triton
import triton.language as tl

from unified_attn.ops.backward.layer import Layer
from unified_attn.ops.softmax import LOG2_E


@triton.jit
def cap(scores: tl.tensor, layer: Layer) -> tl.tuple:
    """The capped scores, the factor that makes them logits in units of log 2, the cap's slope."""
    if layer.softcap is not None:
        tanh = 1 - 2 / (tl.exp2(scores * (layer.scale * 2 * LOG2_E / layer.softcap)) + 1)
        return tanh, layer.softcap * LOG2_E, 1 - tanh * tanh
    else:
        return scores, layer.scale * LOG2_E, 1.0


@triton.jit
def weigh(scores: tl.tensor, factor: tl.tensor, lse: tl.tensor) -> tl.tensor:
    return tl.exp2(scores * factor - lse)


@triton.jit
def score_gradients(
    weights: tl.tensor, slope: tl.tensor, weight_grads: tl.tensor, delta: tl.tensor
) -> tl.tensor:
    """Short of the factor `scale`, which is applied once, to the sums."""
    return weights * slope * (weight_grads - delta)
