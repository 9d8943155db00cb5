"""Training from RL Zoo style configs, and what one does with a run afterwards."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
