"""The entry points through which vLLM finds the backend.

vLLM calls these in the middle of its own imports, so each function imports what it needs.
"""

import os

from vllm_attn_plugin import BACKEND_NAME

CPU_SWITCH = "UNIFIED_ATTN_CPU"


def general_plugin() -> None:
    """Run by every vLLM process before it builds a model."""
    from vllm.platforms import current_platform

    register_backend_name()
    # Another vendor's platform replaces the towers' layer itself, and fails if it is taken.
    if not current_platform.is_out_of_tree():
        from vllm_attn_plugin import towers, whisper

        towers.register()
        whisper.register()


def platform_plugin() -> str | None:
    """Name the CPU platform if the user asked for it, or leave the choice to vLLM."""
    # A spawned process unpickles its config, backend included, before general plugins run.
    register_backend_name()
    if not cpu_requested():
        return None
    # vLLM's model runner launches Triton kernels of its own, and keeps Triton enabled without
    # a driver only if the device list is empty. Both are read when Triton is first imported.
    os.environ.update(TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="")
    return "vllm_attn_plugin.cpu_platform.UnifiedCpuPlatform"


def register_backend_name() -> None:
    """Make `--attention-backend UNIFIED_ATTN` valid in this process."""
    from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

    if BACKEND_NAME not in AttentionBackendEnum.__members__:
        register_backend(BACKEND_NAME, "vllm_attn_plugin.backend.UnifiedAttentionBackend")


def cpu_requested() -> bool:
    value = os.environ.get(CPU_SWITCH) or "0"
    if value not in ("0", "1"):
        # vLLM would log an ordinary exception from a platform plugin and carry on.
        raise SystemExit(f"{CPU_SWITCH} must be 1 (serve on the CPU) or 0, not {value!r}.")
    return value == "1"
