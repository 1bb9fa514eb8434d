"""A filled cache, the chase and checked arms for the suite on mixed attention."""

from attnbench_suites._mixed.arms import MixedArms

__all__ = ["MixedArms"]
