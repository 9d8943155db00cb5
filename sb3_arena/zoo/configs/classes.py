"""Turning a name in a config into a class, and only into the kind of class that its key calls for."""

import importlib
import re
from collections.abc import Iterable
from types import ModuleType

from sb3_arena.common.checks import MAX_DEPTH, unknown_name

_SB3 = "stable_baselines3.common."

# key -> (the class that its value must derive from, the modules in which a bare name is looked up)
CLASS_KEYS: dict[str, tuple[str, tuple[str, ...]]] = {
    "policy": (_SB3 + "policies.BasePolicy", ()),
    "activation_fn": ("torch.nn.Module", ("torch.nn",)),
    "optimizer_class": ("torch.optim.Optimizer", ("torch.optim", _SB3 + "sb2_compat.rmsprop_tf_like")),
    "features_extractor_class": (_SB3 + "torch_layers.BaseFeaturesExtractor", (_SB3 + "torch_layers",)),
    "replay_buffer_class": (_SB3 + "buffers.BaseBuffer", (_SB3 + "buffers", "stable_baselines3.her")),
    "rollout_buffer_class": (_SB3 + "buffers.BaseBuffer", (_SB3 + "buffers",)),
    "env_wrapper": ("gymnasium.Wrapper", ("gymnasium.wrappers", _SB3 + "atari_wrappers")),
    "vec_env_wrapper": (_SB3 + "vec_env.VecEnvWrapper", (_SB3 + "vec_env",)),
    "callback": (_SB3 + "callbacks.BaseCallback", (_SB3 + "callbacks",)),
}
_SHORT_MODULES = {"nn": "torch.nn", "optim": "torch.optim", "th": "torch", "gym": "gymnasium"}


def import_module(name: str, wanted_by: str) -> ModuleType:
    """Import a module that a user named, with a one-line error if it is not there."""
    # Importing a package's __main__ would run its program.
    if not re.fullmatch(rf"((?!__)\w+\.){{,{MAX_DEPTH}}}(?!__)\w+", name):
        raise ValueError(f"{wanted_by:.200}: {name!r:.200} is not the name of an importable module.")
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        raise ValueError(f"{wanted_by}: {error}. Check the spelling, or install it.") from error


def import_extra(name: str, extra: str) -> ModuleType:
    """Import a module that only comes with one of our extras."""
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        raise ImportError(f'This needs {error.name}. Install it with: pip install "sb3_arena[{extra}]"') from error


def import_packages(names: Iterable[str]) -> None:
    """Import the packages that register a user's envs."""
    for name in names:
        import_module(name, "--gym-packages")


def resolve_class(key: str, name: object) -> type:
    """The class that ``name`` stands for under ``key``, one of ``CLASS_KEYS``."""
    base_path, homes = CLASS_KEYS[key]
    base_module, _, base_name = base_path.rpartition(".")
    base = getattr(importlib.import_module(base_module), base_name)
    if not isinstance(name, str):
        raise ValueError(f"{key} must be the name of a {base_name} class, got {name!r:.80}.")

    def fits(found: object) -> bool:
        return isinstance(found, type) and issubclass(found, base)

    path, dot, class_name = name.strip().rpartition(".")
    root, _, rest = path.partition(".")
    module_names = [f"{_SHORT_MODULES.get(root, root)}.{rest}".rstrip(".")] if dot else homes
    modules = [import_module(module_name, f"{key} {name}") for module_name in module_names]
    for module in modules:
        found = getattr(module, class_name, None)
        if fits(found):
            return found  # type: ignore[return-value]
        if found is not None and dot:
            raise ValueError(f"{key} must name a subclass of {base_name}, and {name} is not one.")
    valid = [path + dot + other for module in modules for other, found in vars(module).items() if fits(found)]
    lazy = [path + dot + other for module in modules for other in getattr(module, "__all__", ())]
    raise unknown_name(key, name, valid or lazy) if valid or lazy else ValueError(f"{path} has no {base_name} class.")
