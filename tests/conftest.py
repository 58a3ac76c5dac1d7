import os
from unittest import mock
import pytest
import torch

# Triton and vLLM read these as they are imported.
if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")
    os.environ.setdefault("UNIFIED_ATTN_CPU", "1")


@pytest.fixture(autouse=True, scope="module")
def restored_environment():
    """Commands run in this process set vLLM's log level, which later servers would inherit."""
    with mock.patch.dict(os.environ):
        yield


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs a GPU, and is skipped without one")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
