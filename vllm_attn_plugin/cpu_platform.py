"""The platform behind `UNIFIED_ATTN_CPU=1`: vLLM's GPU wheel, serving without a GPU."""

from __future__ import annotations

import importlib
import os
from typing import TYPE_CHECKING

import torch
from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import DeviceCapability
from vllm.v1.attention.backends.registry import AttentionBackendEnum

from vllm_attn_plugin import BACKEND_NAME
from vllm_attn_plugin.registration import CPU_SWITCH

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.attention.selector import AttentionSelectorConfig

# Left to itself, vLLM gives most of the machine's memory to the cache.
DEFAULT_KV_CACHE_BYTES = 1 << 30

# Validation insists on a GPU generation. The interpreter does what a recent one does.
INTERPRETER_CAPABILITY = DeviceCapability(9, 0)


class UnifiedCpuPlatform(CpuPlatform):
    """Runs the same model runner and backend class as a GPU does, eagerly."""

    @property
    def supported_dtypes(self) -> list[torch.dtype]:
        # Only `--dtype auto` reads this. On Intel AMX, 16-bit weights need vLLM's CPU build.
        return [torch.float32]

    @classmethod
    def import_kernels(cls) -> None:
        importlib.import_module("vllm_attn_plugin.cpu_ops")

    @classmethod
    def apply_config_platform_defaults(cls, vllm_config: VllmConfig) -> None:
        # vllm.config cannot be imported until the platform is known.
        from vllm.config import CompilationMode, CUDAGraphMode

        vllm_config.compilation_config.mode = CompilationMode.NONE
        vllm_config.compilation_config.cudagraph_mode = CUDAGraphMode.NONE
        vllm_config.compilation_config.custom_ops = ["none"]
        vllm_config.kernel_config.enable_jit_warmup = False
        if vllm_config.cache_config.kv_cache_memory_bytes is None:
            vllm_config.cache_config.kv_cache_memory_bytes = DEFAULT_KV_CACHE_BYTES
        if vllm_config.attention_config.backend is None:
            vllm_config.attention_config.backend = AttentionBackendEnum[BACKEND_NAME]

    @classmethod
    def check_and_update_config(cls, vllm_config: VllmConfig) -> None:
        # The parent's version tunes for the CPU build, and adds a worker process to do so.
        attention = vllm_config.attention_config
        for backend in (attention.backend, *attention.backend_per_kind.values()):
            if backend is not None and backend.name != BACKEND_NAME:
                raise ValueError(
                    f"{CPU_SWITCH}=1 serves through {BACKEND_NAME} only, but {backend.name} was "
                    f"selected. Select {BACKEND_NAME}, or unset {CPU_SWITCH}."
                )
        vllm_config.scheduler_config.async_scheduling = False
        # vLLM's other way to merge results across ranks cannot run in the interpreter.
        vllm_config.parallel_config.dcp_comm_backend = "a2a"
        # An image's first tokens attend to its last, so a step must not end inside it.
        model, scheduler = vllm_config.model_config, vllm_config.scheduler_config
        if model is not None and model.is_mm_prefix_lm and scheduler.is_multimodal_model:
            scheduler.disable_chunked_mm_input = True
        if vllm_config.parallel_config.worker_cls == "auto":
            vllm_config.parallel_config.worker_cls = "vllm.v1.worker.cpu_worker.CPUWorker"
        # A fork would inherit a Triton that the user's script imported outside the interpreter.
        os.environ.setdefault("VLLM_WORKER_MULTIPROC_METHOD", "spawn")

    @classmethod
    def get_attn_backend_cls(
        cls,
        selected_backend: AttentionBackendEnum | None,
        attn_selector_config: AttentionSelectorConfig,
        num_heads: int | None = None,
    ) -> str:
        backend = AttentionBackendEnum[BACKEND_NAME]
        objections = backend.get_class().validate_configuration(
            device_capability=INTERPRETER_CAPABILITY, **attn_selector_config._asdict()
        )
        if objections:
            raise ValueError(
                f"{BACKEND_NAME} cannot serve this configuration: {'; '.join(objections)}."
            )
        return backend.get_path()
