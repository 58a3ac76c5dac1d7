"""Everything that the attention loops read and write for one layer."""

from typing import NamedTuple

from unified_attn.ops.memory import Packed, PackedKV, Paged, Partials
from unified_attn.ops.output import Output
from unified_attn.ops.softmax import Logits
from unified_attn.ops.work_list import WorkList


class Operands(NamedTuple):
    """Put together inside a kernel: Triton 3.6 loses a stride of 1 in a nested argument."""

    work: WorkList
    query: Packed
    kv: Paged | PackedKV
    out: Output
    partials: Partials
    logits: Logits
