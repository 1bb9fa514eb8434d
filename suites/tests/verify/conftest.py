from pathlib import Path

import pytest

import attnbench

KERNELS = Path(__file__).parent / "kernels"
EXAMPLES = Path(__file__).parents[3] / "examples" / "verify"


@pytest.fixture(scope="session")
def target():
    """`faulty.py:attend` as a full FILE.py:FUNCTION, among the test kernels or the examples."""

    def find(name):
        folder = KERNELS if (KERNELS / name.partition(":")[0]).exists() else EXAMPLES
        return str(folder / name)

    return find


@pytest.fixture(scope="session")
def load(target):
    return lambda name: attnbench.load_function(target(name))
