"""A small model with the settings to serve it under, and the comparison of two engines' answers."""

import os
import pickle
import subprocess
import sys
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from local_server import PRIVATE_ENVIRONMENT
from serving.processes import TESTS_ON_PATH
from serving.small_engine import Job, make_waves
from serving.small_models import MAX_LENGTH, MODELS


@dataclass(frozen=True)
class Scenario:
    model: str
    options: dict[str, Any] = field(default_factory=dict)
    environment: dict[str, str] = field(default_factory=dict)
    sampling: dict[str, Any] = field(default_factory=dict)
    damage: tuple[str, ...] = ()
    regroup: bool = False

    def waves(self, lengths, shared_prefix):
        return make_waves(lengths, MODELS[self.model].image_tokens, shared_prefix)

    def run(self, checkpoint, waves, folder, **defaults):
        model = MODELS[self.model]
        options = {
            "model": str(checkpoint),
            "attention_backend": "UNIFIED_ATTN",
            "skip_tokenizer_init": model.processor is None,
            "max_model_len": MAX_LENGTH,
            "max_logprobs": -1,
            "disable_log_stats": False,
            "kv_cache_memory_bytes": 1 << 28,
            "gpu_memory_utilization": 0.03,
        }
        if model.image_tokens:
            options["limit_mm_per_prompt"] = {"image": 1, "video": 0}
        options |= defaults | self.options
        if (drafter := options.get("speculative_config", {})).get("method") == "draft_model":
            options["speculative_config"] = drafter | {"model": str(checkpoint)}

        job = Job(options, model.architecture, waves, self.sampling, self.damage, self.regroup)
        (folder / "job").write_bytes(pickle.dumps(job))
        environment = {
            **os.environ,
            **PRIVATE_ENVIRONMENT,
            **TESTS_ON_PATH,
            "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
            "VLLM_TRITON_FORCE_FIRST_CONFIG": "1",  # Mamba's kernels would tune for a minute.
            "GLOO_SOCKET_IFNAME": "lo",
            "HF_HUB_OFFLINE": "1",
            **self.environment,
        }
        command = [sys.executable, "-m", "serving.small_engine", folder / "job", folder / "outcome"]
        with (folder / "log").open("w") as log:
            result = subprocess.run(command, env=environment, stdout=log, stderr=log, timeout=900)
        assert result.returncode == 0, (folder / "log").read_text()[-3000:]
        return pickle.loads((folder / "outcome").read_bytes())


def comparable_steps(answer, expected):
    """A near tie may go either way, and then the two go on from different tokens."""
    pairs = enumerate(zip(answer.tokens, expected.tokens, strict=True))
    return next((step + 1 for step, (a, b) in pairs if a != b), len(expected.figures))


def differences(answer, expected):
    """For each step, the root mean square over the vocabulary."""
    assert answer.prompt == expected.prompt
    steps = comparable_steps(answer, expected)
    return np.sqrt(np.square(answer.figures[:steps] - expected.figures[:steps]).mean(axis=1))


def largest_difference(answers, expected_answers):
    pairs = zip(answers, expected_answers, strict=True)
    return float(np.max([differences(*pair).max() for pair in pairs]))  # NaN if any is.


def describe_misses(answers, expected_answers, tolerance):
    return [
        f"request {index}, of {len(answer.prompt)} tokens: {found[:8].round(2)}"
        for index, (answer, expected) in enumerate(zip(answers, expected_answers, strict=True))
        if not (found := differences(answer, expected)).max() < tolerance
    ]


def accepted_share(outcome):
    drafted = outcome.counters["vllm:spec_decode_num_draft_tokens"]
    assert drafted > 0
    return outcome.counters["vllm:spec_decode_num_accepted_tokens"] / drafted
