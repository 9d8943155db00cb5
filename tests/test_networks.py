"""Our quick network and Adam give what torch's own layers and optimiser give."""

import copy
import pickle

import numpy as np
import pytest
import torch as th
from torch import nn

from sb3_arena.networks.adam import Adam, make_optimizer
from sb3_arena.networks.layers import in_numpy, in_pieces
from sb3_arena.networks.mlp import Mlp, hidden_sizes


@pytest.fixture(autouse=True)
def seeded():
    th.manual_seed(0)


@pytest.mark.parametrize("activation_fn", [nn.ReLU, nn.Tanh, nn.Sigmoid, nn.GELU, nn.PReLU])
@pytest.mark.parametrize("sizes", [[3, 2], [3, 5, 1], [3, 5, 4, 2]], ids=str)
@pytest.mark.parametrize(("copies", "shape"), [(None, (7, 3)), (None, (3,)), (2, (2, 7, 3)), (2, (1, 7, 3))])
def test_outputs_and_gradients_are_those_of_plain_layers(activation_fn, sizes, copies, shape):
    mlp, inputs = Mlp(sizes, activation_fn, copies), th.randn(shape, requires_grad=True)
    ours, plain = mlp(inputs), mlp[:](inputs)
    th.testing.assert_close(ours, plain)
    wanted = [inputs, *mlp.parameters()]
    th.testing.assert_close(th.autograd.grad(ours.sin().sum(), wanted), th.autograd.grad(plain.sin().sum(), wanted))
    if len(shape) > 1:
        np.testing.assert_allclose(in_numpy(mlp)(inputs.detach().numpy()), plain.detach(), atol=1e-6)


def test_the_whole_network_is_one_node():
    outputs = Mlp([3, 5, 5, 2], nn.Tanh)(th.randn(4, 3))
    assert {type(node).__name__ for node, _ in outputs.grad_fn.next_functions if node} == {"AccumulateGrad"}


@pytest.mark.parametrize(
    "change",
    [
        lambda mlp: mlp.append(nn.Softmax(1)),
        lambda mlp: mlp.__setitem__(1, nn.ELU()),
        lambda mlp: mlp[0].register_forward_hook(lambda module, inputs, outputs: -outputs),
        lambda mlp: mlp.register_forward_hook(lambda module, inputs, outputs: -outputs),
        lambda mlp: nn.utils.parametrizations.orthogonal(mlp[0]),
    ],
)
def test_a_changed_network_acts_as_changed(change):
    mlp, inputs = Mlp([3, 5, 2], nn.Tanh), th.randn(4, 3)
    before = mlp(inputs)
    change(mlp)
    assert not th.allclose(mlp(inputs), before)
    np.testing.assert_allclose(in_numpy(mlp)(inputs.numpy()), mlp(inputs).detach(), atol=1e-6)


def test_it_can_be_copied_and_mapped_over():
    mlp, inputs = Mlp([3, 5, 2], nn.ReLU), th.randn(6, 4, 3)
    for twin in copy.deepcopy(mlp), pickle.loads(pickle.dumps(mlp)):
        assert twin.plain_parts()
        th.testing.assert_close(twin(inputs[0]), mlp(inputs[0]))
    th.testing.assert_close(th.vmap(mlp)(inputs), mlp[:](inputs))


@pytest.mark.parametrize(
    ("net_arch", "expected"),
    [((8, 4), [[8, 4], [8, 4]]), ({"pi": [8], "vf": [4]}, [[8], [4]]), ([{"vf": [4]}], [[], [4]]), ([], [[], []])],
)
def test_net_arch_takes_sb3s_forms(net_arch, expected):
    assert hidden_sizes(net_arch, "pi", "vf") == expected


def test_a_huge_network_is_refused_before_it_is_made():
    with pytest.raises(ValueError, match="limit"):
        Mlp([4, 10**9, 10**9, 2], nn.ReLU)


@pytest.mark.parametrize("shape", [(1, 4), (1025, 4), (200, 50_000)])
def test_pieces_hold_each_row_once(shape):
    rows = np.broadcast_to(np.arange(shape[0])[:, None], shape)
    assert in_pieces(lambda piece: piece[:, 0], rows).tolist() == list(range(shape[0]))


@pytest.mark.parametrize("dtype", [th.float32, th.float64])
def test_adam_steps_as_torchs_and_takes_over_its_state(dtype):
    theirs = th.randn(5, 3, dtype=dtype, requires_grad=True)
    ours, reference = theirs.detach().clone().requires_grad_(), th.optim.Adam([theirs], 0.1, (0.7, 0.9), 1e-3)
    for step in range(6):
        if step in (0, 3):
            optimizer = Adam([ours])
            optimizer.load_state_dict(reference.state_dict())
        for weights, each in (ours, optimizer), (theirs, reference):
            each.zero_grad()
            weights.sin().sum().backward()
            each.step()
        th.testing.assert_close(ours, theirs)


def test_options_that_ours_lacks_get_torchs_adam():
    groups = [th.zeros(1, requires_grad=True)]
    assert type(make_optimizer(th.optim.Adam, groups, 0.1, {"eps": 1e-5})) is Adam
    assert type(make_optimizer(th.optim.Adam, groups, 0.1, {"weight_decay": 0.1})) is th.optim.Adam
