"""The work of a job: choose the pictures, run the model over them in batches, write the answers."""

import contextlib
import errno
import hashlib
import itertools
import os
import uuid
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol, TypeVar

from filelock import FileLock, Timeout
from PIL import Image

from impasto.captioning.request import CaptionRequest, Request
from impasto.captioning.sidecars import Captions, Masks, NothingFound, Sidecars
from impasto.captioning.writer import Writer
from impasto.dataset.captions.text import UnusableCaption
from impasto.dataset.editing.journal import Change, ReadOnly, files_changed_by, require_writable
from impasto.dataset.editing.locks import file_lock
from impasto.dataset.folders.pairing import read_mask_folder
from impasto.dataset.folders.scan import Item, scan_folder
from impasto.dataset.media.digests import digest_if_readable
from impasto.dataset.media.parts import file_of
from impasto.dataset.media.pictures import UnusablePicture
from impasto.settings.data import DataFolder
from impasto_system.errors import Refused
from impasto_system.files import WriteFailed
from impasto_system.home import data_folder
from impasto_system.store import DamagedStore, Store
from impasto_system.text import counted
from impasto_system.threads import map_in_threads
from impasto_system.worker import Caller

T = TypeVar("T")
# Errors that affect one file (a name too long, a file in use), unlike a full disk. These skip it.
_FAULTS_OF_ONE_FILE = (errno.EACCES, errno.EPERM, errno.EINVAL, errno.ENAMETOOLONG, errno.EISDIR)


class Model(Protocol):
    # A picture need not be read larger than this.
    side: int
    batch_size: int

    def prepare(self, picture: Image.Image) -> Any: ...

    def run(self, pictures: Sequence[Any]) -> Sequence[Any]: ...


Loaded = Model | Writer


class _Task(NamedTuple):
    item: Item
    file: Path
    # What the file held when the job began.
    digest: str | None


def work(request: Request, load_model: Callable[[], Loaded], caller: Caller) -> None:
    """Caption or mask a folder's pictures. The model is loaded only if there is work for it.

    The caller is told of each picture that is "written" or "skipped", and how many are "kept".
    """
    options = request.model_dump(include={"caption_extension", "masks"})
    # A mask belongs to the whole file, and each crop or cut has a caption of its own.
    has_parts = isinstance(request, CaptionRequest)
    scan = scan_folder(
        DataFolder.model_construct(path=request.folder, **options), caller, parts=has_parts
    )
    root = scan.root.resolve()
    if not scan.items:
        raise Refused(f"There are no pictures in {scan.root}.", "Choose a folder that holds some.")
    for folder in scan.unreadable_folders:
        caller.notice(f"Could not open the folder {folder}.")
    sidecars: Sidecars
    if isinstance(request, CaptionRequest):
        sidecars = Captions(request, Counter(item.path for item in scan.items))
    else:
        scan, in_mask_folder = read_mask_folder(scan)
        sidecars = Masks(request, in_mask_folder)
    label = f"Write automatic {sidecars.noun}s"
    with (
        claim_folder(root, sidecars.noun, request) as job_id,
        Change(root, label, job=job_id, group=request.undo_group) as change,
    ):
        job = _Job(root, sidecars, change, caller)
        if tasks := job.plan(job.selected(scan.items, request.files), job_id):
            job.run(tasks, load_model())


@contextlib.contextmanager
def claim_folder(root: Path, noun: str, request: Request) -> Iterator[str]:
    """Keep other jobs of this kind out of a folder, and yield the job's id in the journal.

    A request reuses its id, so that it can resume, until it succeeds or another replaces it.
    """
    name = f"{noun}-{hashlib.sha256(os.fsencode(root)).hexdigest()[:32]}.json"
    unfinished = Store(data_folder() / "captioning" / name)
    asked = ascii(
        request.model_dump(exclude={"folder", "undo_group", "backend", "gpu", "cpu", "may_upload"})
    )
    try:
        lock = FileLock(unfinished.path.with_suffix(".lock")).acquire(timeout=2)
    except Timeout:
        cause = f"Another job is writing {noun}s in {root}."
        raise Refused(cause, "Wait for it to end, or cancel it.") from None
    except OSError as error:
        raise WriteFailed(unfinished.path, error) from error
    with lock:
        try:
            job_id = unfinished.read(lambda ids: ids.get(asked))
        except DamagedStore:
            job_id = None
        job_id = job_id or uuid.uuid4().hex
        unfinished.write({asked: job_id})
        yield job_id
        unfinished.path.unlink(missing_ok=True)


@dataclass
class _Job:
    root: Path
    sidecars: Sidecars
    change: Change
    caller: Caller

    def selected(self, items: Sequence[Item], files: Sequence[str] | None) -> list[Item]:
        """Find the items by their names. A file's name stands for all its parts."""
        by_name = {item.name: [item] for item in items}
        for item in (item for item in items if item.part):
            by_name.setdefault(item.path, []).append(item)
        chosen = {item.name: item for item in items} if files is None else {}
        for name in files or ():
            # A mask job has no parts, and takes a part's name for its file's.
            found = by_name.get(name) or [i for i in by_name.get(file_of(name), ()) if not i.part]
            chosen |= {item.name: item for item in found}
            if not found:
                self._skip(name, f"It is not one of the pictures in {self.root}.")
        for name, item in chosen.items():
            if item.problem:
                self._skip(name, item.problem)
        return [item for item in chosen.values() if item.usable]

    def plan(self, items: list[Item], job_id: str) -> list[_Task]:
        """Choose the files to write, less those that this job wrote before it was stopped."""
        done = files_changed_by(self.root, job_id)
        wanted = [item for item in items if self.sidecars.is_wanted(item)]
        tasks: dict[Path, _Task] = {}
        read_only, done_before = {}, 0
        for item in wanted:
            self.caller.progress("Checking what there is to do")
            file = self.sidecars.file(item)
            try:
                require_writable(file)
            except ReadOnly as error:
                read_only[item.name] = error
                continue
            task = _Task(item, file, digest_if_readable(file))
            if file.resolve() in done:
                done_before += 1
            elif not self.sidecars.is_as_scanned(item):
                self._skip_edited(item)
            elif first := tasks.get(file):
                self._skip(item.name, f"It shares {file.name} with {first.item.name}. Rename one.")
            else:
                tasks[file] = task
        if read_only and len(read_only) == len(wanted):
            raise next(iter(read_only.values()))
        for path, problem in read_only.items():
            self._skip(path, str(problem))
        if done_before:
            earlier = counted(done_before, self.sidecars.noun)
            self.caller.notice(f"Going on with a job that stopped after {earlier}.")
        self.caller.tell("kept", len(items) - len(wanted) + done_before)
        return list(tasks.values())

    def run(self, tasks: list[_Task], model: Loaded) -> None:
        stage = f"Writing {self.sidecars.noun}s"
        self.caller.progress(stage, 0, len(tasks))
        with contextlib.closing(map_in_threads(lambda t: self._read(t, model), tasks)) as read:
            done = 0
            for batch in _batches(zip(tasks, read, strict=True), model.batch_size):
                ready = []
                for task, picture in batch:
                    if isinstance(picture, UnusablePicture):
                        self._skip(task.item.name, picture.explanation)
                    else:
                        ready.append((task, picture))
                answers = model.run([picture for _, picture in ready]) if ready else []
                for (task, _), answer in zip(ready, answers, strict=True):
                    with file_lock(task.file):
                        self._write(task, answer)
                done += len(batch)
                self.caller.progress(stage, done, len(tasks))

    def _read(self, task: _Task, model: Loaded) -> Any:
        try:
            if isinstance(model, Writer):
                return model.read(task.item)
            return model.prepare(self.sidecars.read(task.item, (model.side, model.side)))
        except UnusablePicture as error:
            return error

    def _write(self, task: _Task, answer: Any) -> None:
        path = task.item.name
        if self._is_edited(task):
            self._skip_edited(task.item)
            return
        try:
            self.sidecars.write(self.change, task.item, answer)
        except (NothingFound, ReadOnly, UnusableCaption) as error:
            self._skip(path, str(error))
        except WriteFailed as error:
            if getattr(error.__cause__, "errno", None) not in _FAULTS_OF_ONE_FILE:
                raise
            self._skip(path, str(error))
        else:
            if digest_if_readable(task.file) != task.digest:
                self.caller.tell("written", path)
            else:
                self.caller.tell("kept", 1)

    def _is_edited(self, task: _Task) -> bool:
        """Tell whether someone saved the file, or one that the new file would hide, meanwhile."""
        return (
            digest_if_readable(task.file) != task.digest
            or self.sidecars.file(task.item) != task.file
            or not self.sidecars.is_as_scanned(task.item)
        )

    def _skip_edited(self, item: Item) -> None:
        noun = self.sidecars.noun
        self._skip(item.name, f"Its {noun} was edited meanwhile, and stays as it is.")

    def _skip(self, path: str, problem: str) -> None:
        self.caller.tell("skipped", path, problem)


def _batches(items: Iterator[T], size: int) -> Iterator[list[T]]:
    """Yield batches that are small at first, so that the user soon sees some answers."""
    for number in itertools.count():
        if not (batch := list(itertools.islice(items, min(size, 2**number)))):
            return
        yield batch
