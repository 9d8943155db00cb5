"""Starting a command quickly."""

import gc
import importlib
import sys


def preload(module: str) -> None:
    """Import a module that brings torch, and hide all that it makes from the garbage collector.

    Those objects last as long as the process. The collector would search them again and again, during the import and at
    the exit, for about a third of a short command's time. Call it after the checks that need no torch.
    """
    if "torch" in sys.modules:  # The command is being called from a program, whose objects are not ours to freeze.
        return
    gc.disable()
    try:
        importlib.import_module(module)
        gc.freeze()
    finally:
        gc.enable()
