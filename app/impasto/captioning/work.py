"""The work of a job: choose the pictures, run the model over them in batches, write the answers."""

import contextlib
import errno
import itertools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol, TypeVar

from PIL import Image

from impasto.captioning.ledger import Ledger, digest_of, open_ledger
from impasto.captioning.messages import Message
from impasto.captioning.request import CaptionRequest, Request
from impasto.captioning.sidecars import Captions, Masks, NothingFound, Sidecars
from impasto.dataset.captions.text import UnusableCaption
from impasto.dataset.editing.journal import Change, ReadOnly, require_writable
from impasto.dataset.editing.locks import file_lock
from impasto.dataset.folders.mask_sources import read_mask_folder
from impasto.dataset.folders.notices import counted
from impasto.dataset.folders.scan import Item, explained, scan_folder
from impasto.dataset.media.pictures import UnusablePicture, read_picture
from impasto_system.errors import Refused
from impasto_system.files import WriteFailed
from impasto_system.progress import Reporter
from impasto_system.threads import map_in_threads

T = TypeVar("T")


class Model(Protocol):
    # A picture need not be read larger than this.
    side: int
    batch_size: int

    def prepare(self, picture: Image.Image) -> Any: ...

    def run(self, pictures: Sequence[Any]) -> Sequence[Any]: ...


class Link(Reporter, Protocol):
    def send(self, message: Message) -> None: ...


class _Task(NamedTuple):
    item: Item
    file: Path
    # What the file held when the job began.
    digest: str | None


def work(request: Request, load_model: Callable[[], Model], link: Link) -> None:
    scan = scan_folder(request.folder, link, caption_extension=request.caption_extension)
    root = scan.root.resolve()
    if not scan.items:
        raise Refused(f"There are no pictures in {scan.root}.", "Choose a folder that holds some.")
    for folder in scan.unreadable_folders:
        link.notice(f"Could not open the folder {folder}.")
    sidecars: Sidecars
    if isinstance(request, CaptionRequest):
        sidecars = Captions(root, request)
    else:
        scan, in_mask_folder = read_mask_folder(scan, request.masks)
        sidecars = Masks(root, request, in_mask_folder)
    label = f"Write automatic {sidecars.noun}s"
    with open_ledger(root, request) as ledger, Change(root, label) as change:
        job = _Job(root, sidecars, ledger, change, link)
        if tasks := job.plan(job.selected(scan.items, request.files)):
            job.run(tasks, load_model())


class _Job:
    def __init__(
        self, root: Path, sidecars: Sidecars, ledger: Ledger, change: Change, link: Link
    ) -> None:
        self._root = root
        self._sidecars = sidecars
        self._ledger = ledger
        self._change = change
        self._link = link

    def selected(self, items: Sequence[Item], files: Sequence[str] | None) -> list[Item]:
        by_path = {item.path: item for item in items}
        paths = list(dict.fromkeys(by_path if files is None else files))
        for path in paths:
            if path not in by_path:
                self._skip(path, f"It is not one of the pictures in {self._root}.")
            elif problem := by_path[path].problem:
                self._skip(path, problem)
        return [item for path in paths if (item := by_path.get(path)) and item.usable]

    def plan(self, items: list[Item]) -> list[_Task]:
        wanted = [item for item in items if self._sidecars.is_wanted(item)]
        tasks: dict[Path, _Task] = {}
        read_only, done_before = {}, 0
        for item in wanted:
            self._link.progress("Checking what there is to do")
            file = self._sidecars.file(item)
            try:
                require_writable(file)
            except ReadOnly as error:
                read_only[item.path] = error
                continue
            task = _Task(item, file, digest_of(file))
            if self._ledger.is_done(file):
                done_before += 1
            elif not self._sidecars.is_as_scanned(item):
                self._skip_edited(item)
            elif first := tasks.get(file):
                self._skip(item.path, f"It shares {file.name} with {first.item.path}. Rename one.")
            else:
                tasks[file] = task
        if read_only and len(read_only) == len(wanted):
            raise next(iter(read_only.values()))
        for path, problem in read_only.items():
            self._skip(path, str(problem))
        if done_before:
            earlier = counted(done_before, self._sidecars.noun)
            self._link.notice(f"Going on with a job that stopped after {earlier}.")
        self._link.send(Message(kept=len(items) - len(wanted) + done_before))
        return list(tasks.values())

    def run(self, tasks: list[_Task], model: Model) -> None:
        stage = f"Writing {self._sidecars.noun}s"
        self._link.progress(stage, 0, len(tasks))
        with contextlib.closing(map_in_threads(lambda t: self._read(t, model), tasks)) as read:
            done = 0
            for batch in _batches(zip(tasks, read, strict=True), model.batch_size):
                ready = []
                for task, picture in batch:
                    if isinstance(picture, UnusablePicture):
                        self._skip(task.item.path, explained(picture))
                    else:
                        ready.append((task, picture))
                answers = model.run([picture for _, picture in ready]) if ready else []
                for (task, _), answer in zip(ready, answers, strict=True):
                    with file_lock(task.file):
                        self._write(task, answer)
                done += len(batch)
                self._link.progress(stage, done, len(tasks))

    def _read(self, task: _Task, model: Model) -> Any:
        try:
            return model.prepare(read_picture(self._root / task.item.path, (model.side,) * 2))
        except UnusablePicture as error:
            return error

    def _write(self, task: _Task, answer: Any) -> None:
        path = task.item.path
        if self._is_edited(task):
            self._skip_edited(task.item)
            return
        self._ledger.will_write(task.file)
        try:
            self._sidecars.write(self._change, task.item, answer)
        except (NothingFound, ReadOnly, UnusableCaption) as error:
            self._skip(path, str(error))
        except WriteFailed as error:
            if _concerns_every_file(error):
                raise
            self._skip(path, str(error))
        else:
            is_written = digest_of(task.file) != task.digest
            self._link.send(Message(written=path) if is_written else Message(kept=1))

    def _is_edited(self, task: _Task) -> bool:
        """Also under another name, which the new file would hide or be taken for."""
        return (
            digest_of(task.file) != task.digest
            or self._sidecars.file(task.item) != task.file
            or not self._sidecars.is_as_scanned(task.item)
        )

    def _skip_edited(self, item: Item) -> None:
        noun = self._sidecars.noun
        self._skip(item.path, f"Its {noun} was edited meanwhile, and stays as it is.")

    def _skip(self, path: str, problem: str) -> None:
        self._link.send(Message(skipped=(path, problem)))


def _concerns_every_file(error: WriteFailed) -> bool:
    """As a full disk does, and a name that is too long or a file that is open elsewhere not."""
    cause = error.__cause__
    own = (errno.EACCES, errno.EPERM, errno.EINVAL, errno.ENAMETOOLONG, errno.EISDIR)
    return not isinstance(cause, OSError) or cause.errno not in own


def _batches(things: Iterator[T], size: int) -> Iterator[list[T]]:
    """Small at first, so that the user soon sees whether the answers are what they want."""
    for number in itertools.count():
        if not (batch := list(itertools.islice(things, min(size, 2**number)))):
            return
        yield batch
