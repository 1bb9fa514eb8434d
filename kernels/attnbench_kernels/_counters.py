"""Counts of the paths that calls really took."""

from collections import Counter

# Raised where a path launches its work, under a name such as "paged.triton".
taken: Counter[str] = Counter()


def path_counts() -> dict[str, int]:
    """Calls per path since the process began. Replays of a CUDA graph are not calls."""
    return dict(taken)
