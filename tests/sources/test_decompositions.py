"""A user's own operators."""

import pytest
import torch
from checks import assert_close

import octavo


@torch.library.custom_op("octavo_tests::gate", mutates_args=())
def gate(x: torch.Tensor, slope: float = 2.0) -> torch.Tensor:
    values = x.numpy()
    return torch.from_numpy(values * slope / (1 + abs(values)))


gate.register_fake(lambda x, slope=2.0: torch.empty_like(x))


class Gated(torch.nn.Linear):
    def forward(self, x):
        return gate(super().forward(x), 3.0)


def test_a_decomposition_unblocks_an_operator_and_is_checked_against_it():
    module, x = Gated(8, 8).eval(), torch.randn(5, 8)
    with pytest.raises(octavo.OctavoError, match=r"(?s)gate.*register_decomposition"):
        octavo.compile(module, (x,))

    octavo.ops.register_decomposition(gate, lambda x, slope=2.0: x * slope)
    with pytest.raises(octavo.OctavoError):
        octavo.compile(module, (x,), recipe="float")

    @octavo.ops.register_decomposition(torch.ops.octavo_tests.gate)
    def _(x, slope=2.0):
        return x * slope / (1 + x.abs())

    assert_close(octavo.compile(module, (x,), recipe="float").run(x[:3])["output"], module(x[:3]))
    with pytest.raises(octavo.OctavoError, match="an operator is"):
        octavo.ops.register_decomposition("gate", abs)
