"""The GPU kernels of mixed attention."""
