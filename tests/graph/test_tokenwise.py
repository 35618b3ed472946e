"""What lies between a language model's layers becomes one call, and what only looks like it does not."""

import copy

import pytest
import torch
import torch.nn.functional as F
from language_models import accelerated, assert_same_text, decoder, prompts
from model_cases import assert_same, calls_in, dictate_times, pruned, tuned_for
from torch import fx, nn
from torch._subclasses.fake_tensor import FakeTensorMode

import zeroskip as zs
from zeroskip._graph.rewriting import rewrite, rewritten


def fused(function, *inputs):
    """The names of its calls once it is rewritten. Its result must be the function's, strides included."""
    module = fx.symbolic_trace(function)
    values = fx.Interpreter(module, garbage_collect_values=False)
    with FakeTensorMode() as mode:
        values.run(*map(mode.from_tensor, inputs))
    for node, value in values.env.items():
        node.meta["example_value"] = value
    ours, theirs = (each(*copy.deepcopy(inputs)) for each in (rewritten(module), function))
    tolerance = 1e-5 if inputs[0].itemsize > 2 else 3e-2
    torch.testing.assert_close(ours, theirs, rtol=tolerance, atol=tolerance, check_stride=True)
    nodes = [node for node in module.graph.nodes if node.op.startswith("call")]
    return [getattr(node.target, "__name__", node.target) for node in nodes]


def unit(x, axis=-1):
    return x * torch.rsqrt(x.pow(2).mean(axis, keepdim=True) + 1e-3)


def operands(dtype=torch.float32):
    return torch.randn(2, 16, 16).to(dtype), torch.randn(2, 16, 16).to(dtype), torch.randn(16).to(dtype)


NORMS = {
    "llama": lambda x, y, w: w * unit(x.to(torch.float32)).type_as(x),
    "gemma": lambda x, y, w: (unit(x.float()) * (1.0 + w.float())).type_as(x),
    "olmo": lambda x, y, w: (w * unit(x.float())).type_as(x),
    "t5": lambda x, y, w: w * (x * torch.rsqrt(x.float().pow(2).mean(-1, keepdim=True) + 0.1)).type_as(w),
    "divided": lambda x, y, w: x / (0.1 + (x * x).mean(dim=[2], keepdim=True)).sqrt() * w,
    "powers": lambda x, y, w: (x.square().mean(-1, True) + 0.1) ** -0.5 * x,
    "functional": lambda x, y, w: F.rms_norm(x, (16,), w, 0.1),
    "with a residual": lambda x, y, w: y + F.rms_norm(x.float(), [16], eps=0.1).type_as(x) * w,
}
GATES = {
    "silu": lambda x, y, w: F.silu(x) * y,
    "gelu": lambda x, y, w: y * F.gelu(x),
    "widened": lambda x, y, w: (F.gelu(x.float(), approximate="tanh") * y.float()).type_as(x),
    "gpt-2": lambda x, y, w: x * 0.5 * (torch.tanh((x + x**3 * 0.044715) * 0.7978845608028654) + 1) * y,
    "bloom": lambda x, y, w: 0.5 * x * (1.0 + torch.tanh(0.79788456 * x * (1 + 0.044715 * x * x))) * y,
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", NORMS | GATES)
def test_each_spelling_is_one_call(name, dtype):
    assert fused((NORMS | GATES)[name], *operands(dtype)) == ["norm" if name in NORMS else "gate"]


def changes_x_midway(x, y, w):
    factor = torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 0.1)
    x.add_(y)
    return x * factor


def changes_the_gate_midway(x, y, w):
    activated = F.silu(x)
    x.view(-1).zero_()
    return activated * y


def reads_the_factor(x, y, w):
    factor = torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 0.1)
    return x * factor, factor


NEAR_MISSES = [
    changes_x_midway,
    changes_the_gate_midway,
    reads_the_factor,
    lambda x, y, w: unit(x, 1),
    lambda x, y, w: unit(x, (1, 2)),
    lambda x, y, w: unit(x.double()),
    lambda x, y, w: unit(x.transpose(1, 2)),
    lambda x, y, w: y * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 0.1),
    lambda x, y, w: x[0] * torch.rsqrt(x[0].pow(2).mean(-1) + 0.1),
    lambda x, y, w: x * torch.rsqrt(x.pow(4).mean(-1, keepdim=True) + 0.1),
    lambda x, y, w: x * torch.rsqrt((x * y).mean(-1, keepdim=True) + 99),
    lambda x, y, w: x * torch.rsqrt(x.pow(2).sum(-1, keepdim=True) + 0.1),
    lambda x, y, w: x * torch.rsqrt(torch.add(x.pow(2).mean(-1, keepdim=True), 0.1, alpha=2)),
    lambda x, y, w: x / (x.pow(2).mean(-1, keepdim=True).sqrt() + 0.1),
    lambda x, y, w: (x.pow(2).mean(-1, keepdim=True) + 0.1).sqrt() / x,
    lambda x, y, w: F.rms_norm(x, (16, 16), eps=0.1),
    lambda x, y, w: F.silu(x) * w,
    lambda x, y, w: F.silu(x) * 2,
    lambda x, y, w: F.silu(x) * y.transpose(1, 2),
    lambda x, y, w: (y.mul_(F.silu(x)), y),
    lambda x, y, w: (F.silu(x, inplace=True) * y, x),
    lambda x, y, w: F.silu(x).to(torch.int32) * y,
    lambda x, y, w: (activated := F.silu(x)) * activated,
    lambda x, y, w: 0.5 * x * (1 + torch.tanh(0.79788456 * x * (1 + 0.044715 * x * y))) * y,
]


@pytest.mark.parametrize("function", NEAR_MISSES)
def test_a_near_miss_is_left_alone(function):
    assert not {"norm", "gate"} & {*fused(function, *operands())}


@pytest.mark.parametrize(
    ("function", "names"),
    [
        (lambda x, y, w: unit(x) * w[:, None], ["norm", "getitem", "mul"]),
        (lambda x, y, w: unit(x) * (1 - w), ["sub", "norm"]),
        (lambda x, y, w: (z := unit(x)) * w + z, ["norm", "mul", "add"]),
        (lambda x, y, w: unit(x) + w, ["norm", "add"]),
        (lambda x, y, w: unit(x.transpose(0, 1)) * w, ["transpose", "norm"]),
        (lambda x, y, w: unit(x.half().float()).half(), ["half", "norm"]),
        (lambda x, y, w: (z := x.chunk(2, -1))[1] * F.silu(z[0]), ["chunk", "getitem", "getitem", "gate"]),
    ],
)
def test_it_takes_in_only_what_fits(function, names):
    assert fused(function, *operands()) == names


@pytest.mark.parametrize(
    ("kind", "precision", "block"),
    [
        ("qwen3", None, "norm layer norm layer norm layer layer norm layer layer gate layer"),
        ("gemma2", None, "norm layer layer layer layer norm norm layer layer gate layer norm"),
        (
            "llama",
            "int8",
            "rounded_norm layer layer layer rounding layer rounded_norm layer layer rounded_gate layer",
        ),
        ("gpt2", "int8", "rounded_norm layer rounding layer rounded_norm layer rounding layer"),
    ],
)
def test_a_decoders_block_is_its_layers_and_a_few_calls(kind, precision, block, monkeypatch):
    def rewriting(graph):
        rewrite(graph)
        graphs.append([getattr(node.target, "__name__", node.target) for node in graph.nodes])

    graphs = []
    monkeypatch.setattr("zeroskip._llm.passes.rewrite", rewriting)
    dictate_times(monkeypatch, lambda *_: 1.0)
    zs.prune(model := decoder(kind, num_hidden_layers=1), "2:4")
    if precision:
        zs.quantize(model, precision)
    assert_same_text(accelerated(model), model, **prompts(3), max_new_tokens=3)
    for names in graphs:
        kept = [name for name in names[names.index(block.split()[0]) :] if name in {*block.split(), "add"}]
        assert " ".join(kept).startswith(block) or " ".join(kept) in block  # A prompt's pass ends early.
    assert any(names.count("layer") >= block.count("layer") for names in graphs)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.RMSNorm(64, 1e-5)
        self.gate, self.up, self.down = nn.Linear(64, 128), nn.Linear(64, 128), nn.Linear(128, 64)
        nn.init.normal_(self.norm.weight)

    def forward(self, x):
        y = self.norm(x)
        return x + self.down(F.silu(self.gate(y)) * self.up(y))


@pytest.mark.parametrize(
    ("device", "dtype", "tolerance"),
    [("cpu", torch.float32, 1e-4), pytest.param("cuda", torch.float16, 1e-2, marks=pytest.mark.gpu)],
)
def test_feature_major_tokens_take_no_copy_and_a_compiler_sees_plain_ops(device, dtype, tolerance):
    model, x = pruned(Block(), "vector:32").to(device, dtype), torch.randn(2, 50, 64).to(device, dtype)
    fast = tuned_for(model, "feature_major")
    assert_same(fast, model, x, tolerance)
    assert calls_in(fast) == ["norm", "layer", "layer", "gate", "layer"]
    for each in (fast, model):
        each.norm.weight.data.neg_()
    torch.compiler.reset()
    compiled = torch.compile(fast, fullgraph=True, dynamic=True, backend="aot_eager")
    for example in (x, x[:, :7], x[:, :20]):
        for each in (fast, compiled):
            assert_same(each, model, example, tolerance)
