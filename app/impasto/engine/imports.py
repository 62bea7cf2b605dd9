"""Does the slow imports of an engine or a probe, as quickly as they can be done."""

import gc
import importlib
import sys
import warnings
from types import ModuleType

from impasto_system.gc_pause import collector_paused
from impasto_system.progress import SILENT, Reporter

# diffusers and transformers import these if they are installed, which takes seconds and can crash.
# Set-up installs none of them, but a user's own environment may have them.
_UNUSED_PACKAGES = "peft", "scipy", "sklearn", "torchaudio"
# In pieces, since a pause can be taken only between two. diffusers imports its models lazily.
_LIBRARIES = (
    "torch",
    "torch._dynamo",
    "diffusers",
    "transformers",
    "diffusers.models.autoencoders",
    "impasto.engine.jobs",
)


def hide_unused_packages() -> None:
    """Make them look uninstalled to this process. Call it before any library looks."""
    for name in _UNUSED_PACKAGES:
        sys.modules.setdefault(name, None)  # type: ignore[arg-type]


def import_module(name: str) -> ModuleType:
    """Import a module, and spare the collector the half a million lasting objects of torch's."""
    if name not in sys.modules:
        with collector_paused():
            importlib.import_module(name)
            gc.freeze()
    return importlib.import_module(name)


def import_libraries(reporter: Reporter = SILENT) -> None:
    """Import all that a task needs. The backend must be active, but the device is not touched."""
    for name in _LIBRARIES:
        reporter.progress("Starting the engine")
        import_module(name)
    # diffusers warns of its own use of what it has deprecated, which reads as a fault in a log.
    warnings.filterwarnings("ignore", category=FutureWarning, module=r"diffusers\.")
