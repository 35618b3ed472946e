"""Finds a model's layers, reads batches, copies a model and compares outputs."""
