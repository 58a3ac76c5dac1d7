"""The vLLM configuration under which the backends are built. No model is loaded."""

import importlib
import json
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal
from unittest.mock import patch

import torch
from vllm.config import AttentionConfig, VllmConfig, set_current_vllm_config
from vllm.engine.arg_utils import EngineArgs
from vllm.platforms import current_platform
from vllm.plugins import load_general_plugins

from vllm_attn_plugin.bench.workload import MAX_MODEL_LEN, MAX_REQUESTS, MAX_STEP_TOKENS, Workload

STAND_IN_MODEL = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "max_position_embeddings": MAX_MODEL_LEN,
}
HOPPER = 90

FlashAttnVersion = Literal[2, 3, 4] | None


def usable_flash_attn_version() -> FlashAttnVersion:
    """None leaves the choice to vLLM, which on Hopper takes version 4 for fp8 without trying it."""
    if current_platform.is_cuda() and current_platform.is_device_capability_family(HOPPER):
        try:
            importlib.import_module("vllm.vllm_flash_attn.cute.interface")
        except Exception:  # A mismatched CuTe DSL raises more than ImportError.
            return 3
    return None


@contextmanager
def engine_config(dtype: torch.dtype, flash_attn_version: FlashAttnVersion) -> Iterator[VllmConfig]:
    load_general_plugins()
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(STAND_IN_MODEL))
        config = EngineArgs(
            model=folder,
            skip_tokenizer_init=True,
            dtype="bfloat16" if dtype == torch.bfloat16 else "float16",
            max_num_seqs=MAX_REQUESTS,
            max_num_batched_tokens=MAX_STEP_TOKENS,
            attention_config=AttentionConfig(flash_attn_version=flash_attn_version),
            additional_config={"unified_attn": {"all": "triton"}},  # Our own kernels.
        ).create_engine_config()
        with set_current_vllm_config(config):
            yield config


@contextmanager
def settings_for(case: Workload, config: VllmConfig) -> Iterator[None]:
    """The features that backends learn of from the model's config, or from the environment."""
    features, model = case.features, config.model_config
    model.is_mm_prefix_lm = bool(features.spans)
    model.model_arch_config.rswa_window = case.window if features.kept_prefix else None
    with patch.dict(os.environ, {"VLLM_BATCH_INVARIANT": "1"} if features.invariant else {}):
        yield
