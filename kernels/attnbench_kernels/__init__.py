"""Attention kernels and KV caches."""
