"""Downloads from Hugging Face only the files that training reads, into its usual cache."""

import contextlib
import functools
import shutil
import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path, PurePosixPath

# Its parts load on first use. They are slow to import, and a local model needs none of them.
import huggingface_hub

from impasto.models.folder import INDEXES, SMALL_FILES, ModelFolder, choose_weights
from impasto.models.hub.rate_limits import ask_hub
from impasto.models.hub.token import TOKENS_PAGE, token_for_downloads
from impasto.models.specs import FamilySpec
from impasto_system.errors import ImpastoError, Refused
from impasto_system.progress import Reporter

_STAGE = "Downloading the model"
_GIVE_TOKEN = "paste it on the window's System page or put it in the HF_TOKEN variable"


def models_folder() -> Path:
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE)


def is_downloaded(model: ModelFolder) -> bool:
    try:
        model.check_complete()
    except Refused:
        return False
    return True


def cached_folders(spec: FamilySpec, component: str) -> list[Path]:
    """Of the family's catalog models, whole or not. The variant's own come first."""
    return [
        folder
        for model in sorted(spec.models, key=lambda model: model.variant != spec.variant)
        for folder in sorted(
            models_folder().glob(
                f"models--{model.hub_id.replace('/', '--')}/snapshots/*/{component}"
            )
        )
    ]


def source_of_parts(spec: FamilySpec) -> str:
    """Where the parts that a model file lacks are downloaded from."""
    return spec.base_model.hub_id


def fetch_description(hub_id: str) -> ModelFolder:
    """What is in the cache is used as it is, so that a resumed run needs no network."""
    from huggingface_hub import errors

    cached = (huggingface_hub.try_to_load_from_cache(hub_id, name) for name in INDEXES)
    with contextlib.suppress(Refused):
        if index := next((path for path in cached if isinstance(path, str)), None):
            model = ModelFolder.open(Path(index).parent)
            model.config(model.spec.components.denoiser)
            model.config("scheduler")
            return model
    # With no reporter to show a wait, a busy server is left to the library, which logs its waits.
    with _explained(hub_id):
        model = ModelFolder.open(_download_index(hub_id).parent)
        try:
            _download(hub_id, f"{model.spec.components.denoiser}/config.json")
            _download(hub_id, "scheduler/scheduler_config.json")
        except (errors.RemoteEntryNotFoundError, errors.LocalEntryNotFoundError):
            # The second is what a mirror's plain 404 becomes.
            _download(hub_id, "config.json")
            _download(hub_id, "scheduler_config.json")
    # The configs tell which variant it is.
    return ModelFolder.open(model.path)


def fetch_weights(hub_id: str, model: ModelFolder, reporter: Reporter) -> ModelFolder:
    if is_downloaded(model):
        return model
    reporter.progress(_STAGE)
    with _explained(hub_id):
        _download_files(hub_id, model, model.path, reporter)
        # The repository may have moved on since its description was cached.
        latest = ModelFolder.open(ask_hub(lambda: _download_index(hub_id), reporter).parent)
    model = replace(model, path=latest.path, index=latest.index)
    model.check_complete()
    return model


def fetch_missing(model: ModelFolder, reporter: Reporter) -> None:
    """Only the components that a model file came without."""
    hub_id = source_of_parts(model.spec)
    reporter.progress(_STAGE)
    with _explained(hub_id):
        index = ask_hub(lambda: _download_index(hub_id), reporter)
        _download_files(hub_id, model, index.parent, reporter)


def file_sizes(hub_id: str, reporter: Reporter, revision: str | None = None) -> dict[str, int]:
    """The size of each file in the repository, by its path."""

    def ask() -> dict[str, int]:
        token = token_for_downloads()
        tree = huggingface_hub.list_repo_tree(
            hub_id, recursive=True, revision=revision, token=token
        )
        return {each.path: each.size for each in tree if isinstance(each, huggingface_hub.RepoFile)}

    return ask_hub(ask, reporter)


def _download_files(hub_id: str, model: ModelFolder, folder: Path, reporter: Reporter) -> None:
    from impasto.models.hub import resumable

    token, sizes = token_for_downloads(), file_sizes(hub_id, reporter)
    wanted = wanted_files(model, list(sizes))
    missing = [sizes[name] for name in wanted if not (folder / name).exists()]
    # Without symbolic links, each file is copied into place.
    copy = max(missing, default=0) if sys.platform == "win32" else 0
    _check_space(sum(missing) + copy - resumable.partial_bytes(hub_id))
    done, total = 0, sum(sizes[name] for name in wanted)
    for name in wanted:
        report = functools.partial(_report, reporter, done, total)
        ask_hub(functools.partial(resumable.download, hub_id, name, token, report), reporter)
        report(sizes[name])
        done += sizes[name]


def wanted_files(model: ModelFolder, names: list[str]) -> list[str]:
    """Configs, vocabularies and one set of weights for each component."""
    by_folder: dict[PurePosixPath, list[str]] = {}
    for path in map(PurePosixPath, names):
        by_folder.setdefault(path.parent, []).append(path.name)
    wanted = set()
    for component in model.missing or model.spec.components.names():
        folder = PurePosixPath(component if PurePosixPath(component) in by_folder else ".")
        files = [name for name in by_folder[folder] if name.endswith(SMALL_FILES)]
        weights = choose_weights(by_folder[folder], smallest=True)
        if weights and component not in model.parts:
            files += weights.files
        wanted |= {str(folder / name) for name in files}
    return sorted(wanted)


def _download(hub_id: str, name: str) -> Path:
    from impasto.models.hub.resumable import download_whole

    return download_whole(hub_id, name, token_for_downloads())


def _download_index(hub_id: str) -> Path:
    from huggingface_hub import errors

    usual, modular = INDEXES
    try:
        return _download(hub_id, usual)
    except (errors.RemoteEntryNotFoundError, errors.LocalEntryNotFoundError):
        return _download(hub_id, modular)


def _report(reporter: Reporter, before: int, total: int, of_this_file: int) -> None:
    reporter.progress(_STAGE, before + of_this_file, total)


def _check_space(needed: int) -> None:
    cache = models_folder()
    free = shutil.disk_usage(cache).free
    if needed > free:
        raise Refused(
            f"The model needs {needed / 2**30:.1f} GiB, and {cache} has {free / 2**30:.1f} free.",
            "Free some space, or set HF_HOME to a folder on another drive.",
        )


def download_failure(hub_id: str, error: Exception, kind: str, instead: str) -> ImpastoError:
    """`kind` is what it should have been, and `instead` says how to do without the download."""
    from huggingface_hub import errors

    if isinstance(error, errors.GatedRepoError):
        return Refused(
            f"{hub_id} is gated: its publisher asks you to accept a licence first.",
            f"Accept it at https://huggingface.co/{hub_id}, make a read token at {TOKENS_PAGE}, "
            f"and {_GIVE_TOKEN}.",
        )
    if isinstance(error, errors.RepositoryNotFoundError | errors.RemoteEntryNotFoundError):
        return Refused(
            f"{hub_id} is neither a folder here nor {kind} on Hugging Face.",
            f"Check the spelling. A private model needs your token: {_GIVE_TOKEN}.",
        )
    responses = (getattr(each, "response", None) for each in (error, error.__cause__))
    if any(getattr(response, "status_code", None) in (401, 403) for response in responses):
        # As with a token that has expired, or that may not read gated models.
        return Refused(
            f"Access to {hub_id} was refused.",
            f"If it is gated, accept its licence at https://huggingface.co/{hub_id}. "
            f"Then make a read token at {TOKENS_PAGE}, and {_GIVE_TOKEN}. "
            f"If it is not, a proxy or mirror may block it. {instead}",
        )
    reason = str(error.__cause__ or error).strip().partition("\n")[0].rstrip(".")
    if "CERTIFICATE_VERIFY_FAILED" in reason:
        return ImpastoError(
            f"Could not download {hub_id}: the server's certificate is not trusted.",
            "Check this computer's date. Behind a proxy that inspects traffic, put its "
            f"certificate's file in the SSL_CERT_FILE variable. {instead}",
        )
    return ImpastoError(
        f"Could not download {hub_id}: {reason}.",
        "Check the name and your connection, then try again: it goes on where it stopped. "
        f"{instead}",
    )


@contextlib.contextmanager
def _explained(hub_id: str) -> Iterator[None]:
    try:
        yield
    except ImpastoError:
        raise
    except Exception as error:  # The hub's transports share no base class.
        instead = "A diffusers folder works with no network."
        raise download_failure(hub_id, error, "a diffusers model", instead) from error
