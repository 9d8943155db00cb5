"""torch's Adam, without its ties to torch's compiler."""

import inspect
from typing import Any

import torch as th


class Adam(th.optim.Adam):
    """torch wraps an optimiser's methods to hide them from its compiler, and imports the compiler to do so.

    That import takes several times as long as solving CartPole, so this class has the bare methods.
    """

    add_param_group = inspect.unwrap(th.optim.Adam.add_param_group)
    state_dict = inspect.unwrap(th.optim.Adam.state_dict)
    load_state_dict = inspect.unwrap(th.optim.Adam.load_state_dict)
    zero_grad = inspect.unwrap(th.optim.Adam.zero_grad)
    _bare_step = th.no_grad()(inspect.unwrap(th.optim.Adam.step))

    def step(self, closure: Any = None) -> Any:
        return self._bare_step(closure)
