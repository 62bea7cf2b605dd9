"""What the workers share: onnxruntime's and the server's here, and transformers' in the engine."""

import shutil
from collections.abc import Callable

from wakepy import keep

from impasto.captioning.convert import conversions_folder
from impasto.captioning.fetch import discard_download
from impasto.captioning.models import DamagedModel
from impasto.captioning.request import Request
from impasto.captioning.work import Loaded, work
from impasto_system.actions import action
from impasto_system.errors import ImpastoError
from impasto_system.worker import Caller


def run_job(request: Request, load_model: Callable[[], Loaded], caller: Caller) -> None:
    """Do the work while the computer stays awake, and explain a damaged model or installation."""
    try:
        with keep.running(on_fail="pass"):
            work(request, load_model, caller)
    except DamagedModel as error:
        # Only what Impasto itself converted or downloaded is deleted.
        if error.path.parent.parent == conversions_folder():
            shutil.rmtree(error.path.parent, ignore_errors=True)
        elif not discard_download(error.path):
            raise
        raise ImpastoError(error.cause, "It was thrown away. Try again, to get it anew.") from error
    except ImportError as error:
        cause = f"A package that this needs did not load: {error}."
        raise ImpastoError(cause, "", action("repair it", "setup")) from error
