"""Compiling in threads."""

import ast
import gc
import inspect
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from unified_attn.ops import portable
from unified_attn.ops.launcher import Launcher


@pytest.fixture
def collections_switch_threads():
    """As the finalisers of a compiler's objects do, now and then."""

    def switch(phase, info):
        time.sleep(0.001)

    gc.callbacks.append(switch)
    yield
    gc.callbacks.remove(switch)


def test_threads_can_parse_kernels(collections_switch_threads):
    source = inspect.getsource(portable)

    def parse(depth):
        return parse(depth - 1) if depth else ast.dump(ast.parse(source))

    launch = Launcher(torch.device("cpu"), direct=False)
    with launch.compiling_side_by_side(), ThreadPoolExecutor(4) as pool:
        assert set(pool.map(parse, range(16))) == {parse(0)}
    assert gc.isenabled()
