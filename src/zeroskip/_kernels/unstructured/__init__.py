"""The kernels for unstructured weights that several families share. They run on the CUDA cores.

tiled    input tiles in shared memory, and the filters in a stride-packed form of its own
direct   few outputs, from the bitmask format in place
unpack   the whole weight as a matrix, for the dense family
"""
