"""Importing this registers `attn_implementation="unified_attn"` with transformers.

`masks` learns what a model's queries may see, as a `visibility`. The `wrapper` adds packing and
`sequence_parallel`ism, and hands each call to one of the `implementations`.
"""

from vllm_attn_plugin.transformers.wrapper import (
    OURS,
    pass_boundaries,
    register,
    skip_sequence_parallel,
)

__all__ = ["pass_boundaries", "register", "skip_sequence_parallel"]

register(OURS)
