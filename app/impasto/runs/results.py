"""The adapters that a run leaves in its folder."""

from impasto.runs.checkpoints import best_of, list_checkpoints
from impasto.runs.export import adapter_name, export_checkpoint
from impasto.runs.folder import RunFolder
from impasto.settings.model import Settings


def export_results(run: RunFolder, settings: Settings) -> None:
    """The last checkpoint and the best one, side by side in the run folder."""
    checkpoints = list_checkpoints(run)
    name = adapter_name(run, settings)
    if best := best_of(checkpoints):
        export_checkpoint(best, settings, run.adapter(name, "best"), overwrite=True)
    if checkpoints:
        export_checkpoint(checkpoints[-1], settings, run.adapter(name), overwrite=True)
