"""The cells of the `peers` suite, and other projects' kernels as arms."""
