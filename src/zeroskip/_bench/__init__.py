"""Benchmarks of layers and whole models. Each figure comes with a check of the result."""
