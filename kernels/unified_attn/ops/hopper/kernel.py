"""Set up the pipeline, and give each group of warps its role."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from unified_attn.ops.hopper.loader import load
from unified_attn.ops.hopper.multiplier import multiply
from unified_attn.ops.hopper.pipeline import WARPGROUP_ROWS, allocate_pipeline
from unified_attn.ops.memory import Packed, Paged, Partials
from unified_attn.ops.operands import Operands
from unified_attn.ops.output import Output
from unified_attn.ops.softmax import Logits
from unified_attn.ops.spec import Spec
from unified_attn.ops.tiles import HopperTile
from unified_attn.ops.work_list import WorkList, load_header


@gluon.jit
def attention_hopper(
    work: WorkList,
    query: Packed,
    kv: Paged,
    out: Output,
    partials: Partials,
    logits: Logits,
    SPEC: Spec,
    TILE: HopperTile,
) -> None:
    MULTIPLIERS: gl.constexpr = TILE.rows // WARPGROUP_ROWS
    header = load_header(work)
    programs = gl.minimum(header.hopper_programs, header.hopper_items * SPEC.kv_heads)
    # The other SMs go to the portable kernel, which relies on program 0 to await its inputs.
    if gl.program_id(0) >= gl.maximum(programs, 1):
        return

    layer = Operands(work, query, kv, out, partials, logits)
    pipeline = allocate_pipeline(query.base.dtype.element_ty, SPEC, TILE)

    # Warps and registers are given for all roles but the first, which gets what is left.
    if MULTIPLIERS == 2:
        gl.warp_specialize(
            [
                (multiply, (pipeline, layer, SPEC, TILE, 0)),
                (multiply, (pipeline, layer, SPEC, TILE, 1)),
                (load, (pipeline, layer, SPEC, TILE)),
            ],
            [4, 4],
            [TILE.registers, 504 - 2 * TILE.registers],
        )
    elif MULTIPLIERS == 3:
        gl.warp_specialize(
            [
                (multiply, (pipeline, layer, SPEC, TILE, 0)),
                (multiply, (pipeline, layer, SPEC, TILE, 1)),
                (multiply, (pipeline, layer, SPEC, TILE, 2)),
                (load, (pipeline, layer, SPEC, TILE)),
            ],
            [4, 4, 4],
            [TILE.registers, TILE.registers, 512 - 3 * TILE.registers],
        )
    else:
        gl.warp_specialize(
            [
                (multiply, (pipeline, layer, SPEC, TILE, 0)),
                (multiply, (pipeline, layer, SPEC, TILE, 1)),
                (multiply, (pipeline, layer, SPEC, TILE, 2)),
                (multiply, (pipeline, layer, SPEC, TILE, 3)),
                (load, (pipeline, layer, SPEC, TILE)),
            ],
            [4, 4, 4, 4],
            [TILE.registers, TILE.registers, TILE.registers, 480 - 4 * TILE.registers],
        )
