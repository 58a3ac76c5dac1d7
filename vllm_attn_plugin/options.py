"""Which kernels each component of a model runs: `--additional-config '{"unified_attn": ...}'`."""

import torch
from vllm.config import VllmConfig
from vllm.logger import init_logger

from unified_attn.problem import Geometry, Scoring
from unified_attn.providers import Graphs, Provider, choice
from vllm_attn_plugin import BACKEND_NAME
from vllm_attn_plugin.components import choices_in

# vLLM prints only the loggers below its own.
logger = init_logger("vllm.unified_attn")


def requested(config: VllmConfig, component: str) -> str:
    """The provider that the user named for a component, or "auto"."""
    name = choices_in(config.additional_config)[component]
    if name == "flash_attn" and (version := config.attention_config.flash_attn_version):
        return f"flash_attn_{version}"
    return name


def provider_for(
    config: VllmConfig, component: str, geometry: Geometry, scoring: Scoring, device: torch.device
) -> Provider:
    """The prepared provider of one layer."""
    name = requested(config, component)
    refusal = f"{BACKEND_NAME} cannot run {component} attention on"
    try:
        provider = choice.choose(name, component, geometry, scoring, device).provider
    except ValueError as error:
        raise ValueError(f"{refusal} {name}. {error}") from None
    # The other components tell vLLM through their builder, and it captures less.
    graphed_tower = component == "vision" and config.compilation_config.cudagraph_mm_encoder
    if graphed_tower and provider.GRAPHS is Graphs.NEVER:
        way_out = "Choose triton, or drop cudagraph_mm_encoder."
        raise ValueError(f"{refusal} {provider.NAME} in a CUDA graph. {way_out}")
    announce(component, provider.NAME)
    return provider


def announce(component: str, kernels: str) -> None:
    logger.info_once("%s: %s attention runs on %s", BACKEND_NAME, component, kernels)
