"""Less host work around Whisper. With UNIFIED_ATTN selected, subclasses serve and schedule it."""

import os

from vllm.config import VllmConfig
from vllm.logger import init_logger
from vllm.model_executor.models import ModelRegistry
from vllm.model_executor.models.config import (
    MODELS_CONFIG_MAP,
    VerifyAndUpdateConfig,
    register_model_config,
)

from vllm_attn_plugin import BACKEND_NAME
from vllm_attn_plugin.registration import cpu_requested

SWITCH = "UNIFIED_ATTN_WHISPER"
STOCK = "WhisperForConditionalGeneration"
OURS = "UnifiedWhisperForConditionalGeneration"
SCHEDULER = f"{__name__}.admission.grouping_scheduler"

logger = init_logger("vllm.unified_attn")


class ChooseWhisper(VerifyAndUpdateConfig):
    """The choice is written into the config, which carries it to every process of the server."""

    @staticmethod
    def verify_and_update_config(vllm_config: VllmConfig) -> None:
        backend = vllm_config.attention_config.backend
        # The CPU platform fills in its default backend only after this hook.
        selected = cpu_requested() if backend is None else backend.name == BACKEND_NAME
        if selected and switched_on() and stock_model_serves(vllm_config):
            vllm_config.model_config.hf_config.architectures = [OURS]
            scheduling = vllm_config.scheduler_config
            scheduling.scheduler_cls = scheduling.scheduler_cls or SCHEDULER
            logger.info("%s: Whisper's host work is tuned. %s=0 undoes it.", BACKEND_NAME, SWITCH)


def switched_on() -> bool:
    value = os.environ.get(SWITCH, "").strip() or "1"
    if value not in ("0", "1"):
        raise ValueError(f"{SWITCH} must be 1 (the default) or 0 (vLLM's Whisper), not {value!r}.")
    return value == "1"


def stock_model_serves(vllm_config: VllmConfig) -> bool:
    """False if the user, or another plugin, brought a Whisper of their own."""
    module = getattr(vllm_config.model_config.registry.models[STOCK], "module_name", None)
    return module == "vllm.model_executor.models.whisper"


def register() -> None:
    ModelRegistry.register_model(OURS, f"{__name__}.model:{OURS}")
    if STOCK not in MODELS_CONFIG_MAP:  # Another plugin may have been first.
        register_model_config(STOCK, ChooseWhisper)
