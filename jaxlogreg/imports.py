"""Importing modules on first use."""

import gc
import importlib
import sys
from typing import Any


def import_module(module: str) -> Any:
    """Import with the garbage collector paused, which would traverse JAX's objects repeatedly."""
    if module in sys.modules or not gc.isenabled() or gc.get_freeze_count():
        return importlib.import_module(module)
    gc.disable()
    try:
        return importlib.import_module(module)
    finally:
        # This moves the new objects to the oldest generation without traversing them.
        gc.freeze()
        gc.unfreeze()
        gc.enable()


def import_optional(module: str, extra: str, purpose: str) -> Any:
    try:
        return import_module(module)
    except ImportError as error:
        package = module.partition(".")[0]
        raise ImportError(
            f'{purpose} needs {package}: install the "{extra}" extra of jaxlogreg.'
        ) from error
