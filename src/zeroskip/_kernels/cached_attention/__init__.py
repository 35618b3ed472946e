"""Causal attention over a key-value cache: in PyTorch, Triton, CUDA and C."""
