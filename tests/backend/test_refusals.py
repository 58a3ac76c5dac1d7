"""What we cannot serve stops start-up, and names what can."""

import pytest
import torch
from vllm.model_executor.layers.attention import Attention
from vllm.v1.attention.backends.registry import AttentionBackendEnum
from vllm.v1.attention.selector import AttentionSelectorConfig

from vllm_attn_plugin.backend import UnifiedAttentionBackend
from vllm_attn_plugin.cpu_platform import INTERPRETER_CAPABILITY
from vllm_attn_plugin.refusals import BACKEND_FOR_CACHE


def objections(**changes):
    layer = AttentionSelectorConfig(64, torch.float16, "auto", 16)._replace(**changes)
    return UnifiedAttentionBackend.validate_configuration(
        device_capability=INTERPRETER_CAPABILITY, **layer._asdict()
    )


@pytest.mark.parametrize(
    "feature",
    [
        "has_sink",
        "has_sliding_window",
        "use_adaptive_verification",
        "use_batch_invariant",
        "use_dcp",
        "use_kv_connector",
        "use_mm_prefix",
        "use_non_causal",
        "use_per_head_quant_scales",
        "use_rswa",
    ],
)
def test_vllm_lets_through_what_we_have(feature):
    assert objections(**{feature: True}) == []


@pytest.mark.parametrize(
    ("changes", "advice"),
    [
        ({"use_mla": True, "head_size": 576}, "--attention-backend TRITON_MLA"),
        ({"use_mla": True, "use_sparse": True}, "--attention-backend FLASHMLA_SPARSE"),
        ({"kv_cache_dtype": "int4_per_token_head"}, "--attention-backend TRITON_ATTN"),
        ({"kv_cache_dtype": "nvfp4"}, "--attention-backend FLASHINFER"),
        ({"kv_cache_dtype": "turboquant_k8v4"}, "--attention-backend TURBOQUANT"),
        ({"head_size": 36}, "--attention-backend FLEX_ATTENTION"),
        ({"block_size": 8}, "--block-size to a multiple of 16"),
        ({"use_pcp": True}, "vLLM picks a backend"),
    ],
)
def test_a_refusal_names_the_way_out(changes, advice):
    *reasons, way_out = objections(**changes)
    assert reasons
    assert advice in way_out


def test_the_backends_that_we_recommend_exist():
    assert set(BACKEND_FOR_CACHE.values()) <= set(AttentionBackendEnum.__members__)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"novelty": 1}, "cannot serve attention with novelty: serve it on a GPU"),
        ({"head_size": 36}, "head_size not supported.*FLEX_ATTENTION"),
        ({"chunk_lookback": 1}, "lookback requires the Triton backend"),
    ],
)
def test_what_is_not_built_is_refused_with_the_layer(config, options, message):
    with pytest.raises((ValueError, AssertionError), match=message):
        Attention(**{"num_heads": 2, "head_size": 64, "scale": 0.1} | options)
