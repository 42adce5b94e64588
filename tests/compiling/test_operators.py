"""Each ATen handler against PyTorch, natively and through NumPy, at sizes other than the traced ones."""

import pytest
import torch
import torch.nn.functional as F
from checks import assert_close, kinds, plan_of
from torch import nn

import octavo
from octavo.graph.interpreter import interpret

W = torch.linspace(-1, 1, 48).reshape(6, 8).sin()

# Each takes x [batch, length, 8] and integers n [batch, length] in 0..5, and gives a list of results.
GROUPS = {
    "arithmetic": lambda x, n: [
        torch.add(x, n[..., None], alpha=2),
        1 - x,
        x * x.shape[1],
        x / 3,
        n / 2,
        -x.abs(),
        x**2,
        x**3,
        (x.abs() + 1) ** -0.5,
        (n - 3) // 2,
        (n - 3) % 4,
        torch.div(n - 3, 2, rounding_mode="trunc"),
        x.sign(),
        (3 * x).floor(),
        (3 * x).ceil(),
        x.clamp(-0.5, 0.2),
        n.clamp(min=2),
        torch.maximum(x, x[:, :1]),
        (x.abs() + 1).reciprocal(),
        (x.abs() + 1).rsqrt(),
    ],
    "functions": lambda x, n: [
        x.exp(),
        (x.abs() + 1).log(),
        x.erf(),
        (9 * x).sin(),
        (9 * x).cos(),
        x.abs() ** 1.3,
        x.tanh(),
        x.sigmoid(),
        F.relu(x),
        F.gelu(x),
        F.gelu(x, approximate="tanh"),
        F.silu(x),
        F.hardtanh(x),
        F.leaky_relu(x),
        F.softmax(x, 1),
        F.log_softmax(x, -1),
        F.normalize(x, dim=-1),
        F.layer_norm(x, [8], W[0], W[1]),
        F.rms_norm(x, [8], W[2]),
        F.batch_norm(x.mT, W[0], W[1].abs(), W[2], W[3]),
        F.dropout(x, training=False),
    ],
    "logic": lambda x, n: [
        n == 2,
        n != 2,
        n > 2.5,
        x <= 0,
        (n > 1) & ~(n >= 4),
        (n < 1) | (n > 4),
        torch.where(x > 0, x, 0.5),
        (n > 2).float(),
        x.masked_fill(n[..., None] == 1, 7),
        (3 * x).long(),
        (n > 4).any(1),
        (n > 0).all(1),
        x.isnan(),
    ],
    "movement": lambda x, n: [
        x.permute(2, 0, 1),
        x.mT,
        x[0].T,
        x.flatten(0, 1),
        x[:, -1],
        x[:, :, 1:7:2],
        x[..., None].expand(-1, -1, -1, 3),
        x.repeat(1, 2, 2),
        torch.cat([x, x + 1], 1),
        torch.stack([x, -x], -1),
        *x.split([3, 5], -1),
        *x[..., :2].unbind(-1),
        F.pad(x, (2, -1, 0, 3), value=1),
        x[:, :, torch.tensor([7, -8, 3])],
        x.gather(2, n[..., None]),
        x.index_select(2, torch.tensor([1, 1])),
        x[torch.arange(x.shape[0]), :, n[:, 0]],
        x.tril(),
        x.triu(1),
        torch.zeros_like(x),
        x.new_full((2,), 3.0),
        torch.arange(1, x.shape[1] + 1),
        torch.arange(0, 2, 0.5) + x[..., :4],
    ],
    "reductions": lambda x, n: [
        x.sum(),
        x.sum((0, 2), keepdim=True),
        x.mean(1),
        x.amax(1),
        x.amin(-1),
        *x.max(1),
        x.argmin(-1),
        n.sum(1),
        n.cumsum(1),
        x.cumsum(-1),
        x.norm(dim=1),
    ],
    "products": lambda x, n: [
        F.linear(x, W, W[:, 0]),
        x @ W.T,
        x @ W[0],
        x @ x.transpose(1, 2),
        F.embedding(n, W),
        F.linear(x, x[0]),
        torch.addmm(W[:, 0], x.flatten(0, 1), W.T),
        torch.einsum("bsf,btf->bst", x, x),
        F.scaled_dot_product_attention(x, x, x, is_causal=True),
        F.scaled_dot_product_attention(x, x, x, n[:, :, None] >= n[:, None]),
    ],
}


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x, n):
        return self.function(x, n)


def example(batch, length):
    generator = torch.Generator().manual_seed(batch)
    return torch.randn(batch, length, 8, generator=generator), torch.randint(6, (batch, length), generator=generator)


def compiled(function):
    axes = {0: torch.export.Dim.AUTO, 1: torch.export.Dim.AUTO}
    return octavo.compile(Function(function), example(3, 5), recipe="float", dynamic_shapes=(axes, axes))


def assert_matches_pytorch(model, function, shapes=((1, 1), (2, 19), (33, 40))):
    for shape in shapes:
        x, n = example(*shape)
        for outputs in (model.run((x, n)), interpret(model.graph, {"x": x.numpy(), "n": n.numpy()})):
            for ours, theirs in zip(outputs.values(), function(x, n), strict=True):
                assert ours.dtype == theirs.numpy().dtype
                assert_close(ours, theirs, 1e-5)


@pytest.mark.parametrize("group", GROUPS)
def test_operators_match_pytorch_natively(group):
    def function(x, n):
        return [*GROUPS[group](x, n), x[..., 0] + n]  # the last ties the two inputs' sizes together

    model = compiled(function)
    assert all(step.native for step in plan_of(model).steps)
    assert_matches_pytorch(model, function)


def test_spelled_out_layers_become_single_nodes():
    def function(x, n):
        x = x + n[..., None]
        centred = x - x.mean(-1, keepdim=True)
        x = W[0] * (centred / torch.sqrt(centred.pow(2).mean(-1, keepdim=True) + 1e-5)) + W[1]
        x = 0.5 * x * (1 + torch.erf(x / 2**0.5))
        x = x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6) * W[2]
        x = 0.5 * x * (1 + torch.tanh(0.7978845608 * (x + 0.044715 * x**3)))
        return [x * torch.sigmoid(1.702 * x)]

    model = compiled(function)
    assert kinds(model)[-7:] == ["norm", "gelu", "norm", "gelu_tanh", "mul", "sigmoid", "mul"]
    assert_matches_pytorch(model, function)


def test_an_index_out_of_range_is_an_error_and_no_crash():
    model = compiled(lambda x, n: [x.gather(2, n[..., None]), F.embedding(n + 0 * n, W)])
    x, n = example(2, 3)
    with pytest.raises(octavo.OctavoError, match="outside"):
        model.run((x, n + 100))
