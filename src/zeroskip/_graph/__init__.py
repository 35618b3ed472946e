"""Turns a model into an accelerated one: capture, fuse, choose layouts and kernels, rewrite."""
