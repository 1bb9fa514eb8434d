"""Gives the name `kernels` back to the package that transformers requires.

pytest names these tests `kernels.tests...`, and invents an empty parent module to match.
"""

import importlib
import sys
from contextlib import suppress

if "kernels" in sys.modules and not getattr(sys.modules["kernels"], "__file__", None):
    del sys.modules["kernels"]
    with suppress(ImportError):
        importlib.import_module("kernels")
