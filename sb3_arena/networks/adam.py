"""Adam (Kingma and Ba, 2015), for dense and sparse gradients.

torch's own optimisers import its compiler on first use, which takes longer than solving CartPole, and each of their
steps costs more than a small network's gradient. This one has their interface and the state dict of `torch.optim.Adam`.
"""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch as th

from sb3_arena.common.checks import check_number
from sb3_arena.common.compiled import compiled
from sb3_arena.networks.weights import Views


@compiled
def _step(weights: Any, means: Any, squares: Any, gradient: Any, step_size: float, rates: Any) -> None:
    """Arrays of one shape. `rates` holds 1 - beta1, 1 - beta2 and epsilon."""
    w, m, v, g = weights.reshape(-1), means.reshape(-1), squares.reshape(-1), gradient.reshape(-1)
    mean_rate, square_rate, epsilon = np.float32(rates[0]), np.float32(rates[1]), np.float32(rates[2])
    # A silent unit's averages would decay into the subnormal numbers, on which some processors crawl.
    tiny, size = np.float32(1e-30), np.float32(step_size)
    for i in range(len(w)):
        mean, square = m[i] + mean_rate * (g[i] - m[i]), v[i] + square_rate * (g[i] * g[i] - v[i])
        m[i], v[i] = mean if abs(mean) > tiny else np.float32(0), square if square > tiny else tiny
        w[i] -= size * mean / (np.sqrt(square) + epsilon)


@compiled
def _step_rows(weights: Any, means: Any, squares: Any, rows: Any, gradients: Any, step_sizes: Any, rates: Any) -> None:
    for k, row in enumerate(rows):
        _step(weights[row], means[row], squares[row], gradients[k], step_sizes[k], rates)


class Adam(th.optim.Optimizer):
    """A sparse gradient moves only its own rows, each by its entry in `state[parameter]["row_scales"]`, if given."""

    def __init__(
        self, params: Iterable[Any], lr: float = 1e-3, betas: tuple[float, float] = (0.9, 0.999), eps: float = 1e-8
    ) -> None:
        for beta in betas:
            check_number("Each of Adam's betas", beta, least=0, below=1)
        check_number("Adam's eps", eps, least=0)
        super().__init__(params, {"lr": lr, "betas": tuple(betas), "eps": eps})
        self._views: dict[int, Views] = defaultdict(Views)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._views = defaultdict(Views)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self.param_groups.append({**self.defaults, **param_group, "params": list(param_group["params"])})

    def _parameters(self) -> list[th.Tensor]:
        return [parameter for group in self.param_groups for parameter in group["params"]]

    def zero_grad(self, set_to_none: bool = True) -> None:
        for parameter in self._parameters():
            parameter.grad = None if set_to_none or parameter.grad is None else parameter.grad.zero_()

    def step(self, closure: Any = None) -> Any:
        loss = closure and closure()
        for group in self.param_groups:
            for parameter in group["params"]:
                if (gradient := parameter.grad) is not None:
                    self._update(parameter, gradient, self.state[parameter], group)
        return loss

    def _update(self, weights: th.Tensor, gradient: th.Tensor, state: dict[str, Any], group: dict[str, Any]) -> None:
        if "step" not in state:
            state.update(step=0, exp_avg=th.zeros_like(weights), exp_avg_sq=th.zeros_like(weights))
        state["step"] += 1
        (beta1, beta2), means, squares = group["betas"], state["exp_avg"], state["exp_avg_sq"]
        correction = (1 - beta2 ** state["step"]) ** 0.5
        step_size = group["lr"] * correction / (1 - beta1 ** state["step"])
        rates = 1.0 - beta1, 1.0 - beta2, group["eps"] * correction
        if gradient.is_sparse:
            gradient = gradient.coalesce()
            rows = gradient.indices()[0].numpy()
            scales = state["row_scales"].numpy()[rows] if "row_scales" in state else np.ones(len(rows), np.float32)
            tables = weights.detach().numpy(), means.numpy(), squares.numpy()
            _step_rows(*tables, rows, gradient.values().numpy(), step_size * scales, rates)
        elif arrays := self._views[id(weights)].of((weights, means, squares)):
            _step(*arrays, gradient.contiguous().numpy(), step_size, rates)
        else:
            means.lerp_(gradient, rates[0])
            squares.lerp_(gradient.square(), rates[1])
            weights.detach().addcdiv_(means, squares.sqrt().add_(rates[2]), value=-step_size)

    def state_dict(self) -> dict[str, Any]:
        numbers = {parameter: number for number, parameter in enumerate(self._parameters())}
        return {
            "state": {numbers[parameter]: dict(state) for parameter, state in self.state.items()},
            "param_groups": [{**group, "params": [numbers[p] for p in group["params"]]} for group in self.param_groups],
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        parameters = self._parameters()
        self.state.clear()
        for group, saved in zip(self.param_groups, state_dict["param_groups"], strict=True):
            group.update(saved, params=group["params"])
        for number, state in state_dict["state"].items():
            parameter = parameters[number]
            for name, value in state.items():
                # Compiled code does not check its indices.
                shape = {"step": (), "row_scales": parameter.shape[:1]}.get(name, parameter.shape)
                if np.shape(value) != shape:
                    raise ValueError(f"This optimiser state is for another network: its {name} is not {tuple(shape)}.")
                self.state[parameter][name] = int(value) if name == "step" else value.to(parameter, copy=True)


def make_optimizer(
    optimizer_class: type[th.optim.Optimizer], groups: Iterable[Any], learning_rate: float, options: dict[str, Any]
) -> th.optim.Optimizer:
    """`optimizer_class(groups, lr=learning_rate, **options)`, with our Adam for torch's wherever it does the same."""
    is_plain_adam = optimizer_class is th.optim.Adam and options.keys() <= {"betas", "eps"}
    kind: Any = Adam if is_plain_adam else optimizer_class
    try:
        return kind(groups, **{**options, "lr": learning_rate})
    except TypeError as error:
        raise ValueError(f"optimizer_kwargs do not suit {optimizer_class.__name__}: {error}") from error
