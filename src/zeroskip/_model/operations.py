"""What the names of PyTorch's operations mean, for the pruner and for the planner."""

ELEMENTWISE = frozenset(
    {"relu", "relu6", "leaky_relu", "elu", "gelu", "silu", "mish", "hardswish", "hardsigmoid", "hardtanh"}
    | {"sigmoid", "tanh", "add", "sub", "mul", "truediv", "pow", "square"}
)
"""Each output element comes from the inputs' elements at its own place."""
