"""The profiling pass: named ranges and GPU kernels, tabulated per round."""
