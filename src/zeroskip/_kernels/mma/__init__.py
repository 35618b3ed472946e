"""The tensor-core kernels that "two_four" and "dense8" share. The types and the sparsity are their constants.

warpgroup  the fast one, on Hopper
warp       takes every layer, on every GPU from Ampere on
"""
