"""Compiling, launching, timing and caching. It knows nothing of layers or of sparsity."""
