"""Runs this folder's tests on the Triton kernels, in Triton's interpreter."""

import os
import subprocess
import sys
from pathlib import Path

import pytest


def test_the_triton_kernels_pass_without_a_gpu():
    pytest.importorskip("triton", minversion="3.7", reason="needs Triton 3.7's interpreter")
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "-k", "[interpreted"]
    done = subprocess.run(
        [*command, str(Path(__file__).parent)],
        env={**os.environ, "TRITON_INTERPRET": "1"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-2000:]
