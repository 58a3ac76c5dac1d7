"""Fresh interpreters, for behaviour that depends on what a process has yet to import."""

import os
import subprocess
import sys
from pathlib import Path

from local_server import PRIVATE_ENVIRONMENT

_paths = [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")]
TESTS_ON_PATH = {"PYTHONPATH": os.pathsep.join(filter(None, _paths))}


def run_python(*arguments, **variables):
    """Run Python to its end, with the CPU switch off unless `variables` turn it on."""
    return subprocess.run(
        [sys.executable, *map(str, arguments)],
        env={**os.environ, **PRIVATE_ENVIRONMENT, "UNIFIED_ATTN_CPU": "0", **variables},
        capture_output=True,
        text=True,
        timeout=900,
    )


def output_of(*arguments, **variables):
    result = run_python(*arguments, **variables)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout
