"""An engine's slow imports, which must wait until its backend is active."""

import functools
import gc
import importlib

from impasto_system.gc_pause import collector_paused


@functools.cache
def import_libraries() -> None:
    with collector_paused():
        importlib.import_module("impasto.engine.jobs")
        # diffusers would put these off until a model is loaded.
        importlib.import_module("diffusers.models.autoencoders")
        # Half a million objects that last. Every collection between stages would search them.
        gc.freeze()
