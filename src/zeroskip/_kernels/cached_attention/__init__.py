"""Causal attention over a key-value cache: in PyTorch, in Triton and in C."""
