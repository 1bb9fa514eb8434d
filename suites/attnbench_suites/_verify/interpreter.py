"""Runs Triton kernels on a CPU, and notices whether one really ran."""

import functools
import importlib.util
import os
from typing import Any

import numpy as np

from attnbench import Unsupported


class Interpreter:
    """Make one before the kernel's file is imported: Triton chooses when it decorates."""

    def __init__(self) -> None:
        self.used = False
        if importlib.util.find_spec("triton") is None:
            return
        os.environ["TRITON_INTERPRET"] = "1"
        import triton
        from triton.runtime.autotuner import Autotuner
        from triton.runtime.interpreter import GridExecutor

        launch = GridExecutor.__call__
        broken = (
            triton.__version__.startswith("3.6.") and np.lib.NumpyVersion(np.__version__) >= "2.4.0"
        )

        @functools.wraps(launch)
        def noticed(*args: Any, **kwargs: Any) -> Any:
            self.used = True
            if broken:
                raise Unsupported(
                    "Triton 3.6's interpreter does not work with NumPy 2.4 or later; "
                    "use a GPU, Triton 3.7 or an older NumPy"
                )
            return launch(*args, **kwargs)

        GridExecutor.__call__ = noticed
        # There is no device to time configurations on, so they tie and the first is taken.
        Autotuner._bench = lambda *args, **kwargs: [0.0, 0.0, 0.0]
