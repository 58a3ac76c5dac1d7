"""The name resolves wherever vLLM needs it, and nothing else changes."""

import pickle

from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

from local_server import device_environment
from serving.processes import output_of
from transcribe import BUNDLED_CLIP
from vllm_attn_plugin import registration

UNPICKLE_AS_A_SPAWNED_ENGINE_DOES = """
import pickle, sys
import vllm.config, vllm.plugins

print(pickle.loads(bytes.fromhex(sys.argv[1])).name, vllm.plugins.plugins_loaded)
"""

DESCRIBE_VLLM = """
import os
import vllm.platforms, vllm.plugins
from vllm.config import DeviceConfig, VllmConfig, set_current_vllm_config
from vllm.model_executor.layers.attention import MMEncoderAttention
from vllm.model_executor.models.whisper import WhisperEncoderAttention
from vllm.v1.attention.backends.registry import AttentionBackendEnum

vllm.plugins.load_general_plugins()
print(type(vllm.platforms.current_platform))
print(os.environ.get("TRITON_INTERPRET"), os.environ.get("CUDA_VISIBLE_DEVICES"))
with set_current_vllm_config(VllmConfig(device_config=DeviceConfig("cpu"))):
    for tower in (MMEncoderAttention(2, 64), WhisperEncoderAttention(2, 64)):
        print(tower.name, tower.forward.__qualname__, tower._forward_method.__qualname__)
for backend in AttentionBackendEnum:
    print(backend.name, backend.value, backend.is_overridden())
"""


def test_registering_again_is_harmless():
    registration.general_plugin()
    member = AttentionBackendEnum["UNIFIED_ATTN"]
    registration.general_plugin()
    assert AttentionBackendEnum["UNIFIED_ATTN"] is member
    assert member.get_class().get_name() == "UNIFIED_ATTN"


def test_another_plugin_keeps_the_custom_slot():
    registration.general_plugin()
    custom, ours = AttentionBackendEnum.CUSTOM, AttentionBackendEnum["UNIFIED_ATTN"]
    assert not custom.is_overridden()
    register_backend(custom, "another_plugin.Backend")
    try:
        registration.general_plugin()
        assert custom.get_path() == "another_plugin.Backend"
        assert ours.get_class().get_name() == "UNIFIED_ATTN"
    finally:
        custom.clear_override()


def test_name_unpickles_before_general_plugins_load():
    registration.register_backend_name()
    pickled = pickle.dumps(AttentionBackendEnum["UNIFIED_ATTN"]).hex()
    output = output_of("-c", UNPICKLE_AS_A_SPAWNED_ENGINE_DOES, pickled)
    assert output.splitlines()[-1] == "UNIFIED_ATTN False"


def test_installing_adds_one_name_and_nothing_else():
    quiet = {"VLLM_LOGGING_LEVEL": "ERROR", "TRITON_INTERPRET": "0"}
    *rest, added = output_of("-c", DESCRIBE_VLLM, **quiet).splitlines()
    assert added.startswith("UNIFIED_ATTN ")
    assert rest == output_of("-c", DESCRIBE_VLLM, VLLM_PLUGINS="", **quiet).splitlines()


def test_entry_points_load_without_importing_vllm():
    code = "import sys, vllm_attn_plugin.registration; print('vllm' in sys.modules)"
    assert output_of("-c", code) == "False\n"


def test_offline_llm_accepts_the_name():
    output = output_of(BUNDLED_CLIP.with_name("generate.py"), **device_environment())
    assert "UNIFIED_ATTN: decoder attention runs on" in output
    assert "The capital of France is Paris" in output
