"""`impasto captions DIR ...`: count and edit many captions at once, and undo changes."""

import time
from contextlib import nullcontext
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from impasto.cli.options import CaptionExtensionOption, FolderArgument, JsonFlag, argument, option
from impasto.cli.terminal import err, out, print_json, reporting
from impasto_system.errors import Refused
from impasto_system.paths import quoted
from impasto_system.text import counted

if TYPE_CHECKING:
    from impasto.dataset.editing.tags import Edit
    from impasto.dataset.folders.scan import Item

command = typer.Typer(no_args_is_help=True, rich_markup_mode=None)

Only = Annotated[
    list[str] | None, option("--only PATH", "Only this picture, folder or pattern. Repeatable.")
]
WithTag = Annotated[str | None, option("--with-tag TAG", "Only those whose caption has this tag.")]
DryRun = Annotated[bool, option("--dry-run", "Show the changes, and save nothing.")]
Tags = Annotated[str, argument("TAG", "A tag, or several with commas.")]
Old = Annotated[str, argument("OLD", "What the captions say now.")]
New = Annotated[str, argument("NEW", "What they are to say instead.")]


@command.callback()
def _folder(context: typer.Context, folder: FolderArgument) -> None:
    """Count and edit many captions at once, and undo changes."""
    context.obj = folder.expanduser().absolute()


@command.command()
def tags(
    context: typer.Context,
    only: Only = None,
    with_tag: WithTag = None,
    extension: CaptionExtensionOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Count the captions that hold each tag."""
    from impasto.dataset.editing.tags import tag_counts

    items = _readable(_chosen(context.obj, only, with_tag, extension))
    counts = tag_counts(item.caption.as_written for item in items)
    if as_json:
        print_json({"tags": [{"tag": tag, "count": count} for tag, count in counts]})
    else:
        out.print("\n".join(f"{count:>7,}  {tag}" for tag, count in counts) or "There are no tags.")


@command.command()
def tokens(
    context: typer.Context,
    family: Annotated[str, option("--family NAME", "Such as sdxl or flux1.")],
    trigger: Annotated[str, option("--trigger WORD", "Count with this trigger.")] = "",
    only: Only = None,
    with_tag: WithTag = None,
    extension: CaptionExtensionOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Count each caption's tokens against a model's limit."""
    from impasto.dataset.captions.text import with_trigger
    from impasto.dataset.captions.tokens import count_tokens

    limits = count_tokens("", family)
    if limits is None:
        cause = f"Impasto has no vocabulary to count tokens with for {family}."
        raise Refused(cause, "Name a family that reads captions with CLIP or T5.")
    counts = [
        (item.name, count)
        for item in _readable(_chosen(context.obj, only, with_tag, extension))
        if (count := count_tokens(with_trigger(item.caption.text, trigger), family))
    ]
    counts.sort(key=lambda entry: -entry[1].tokens)
    if as_json:
        items = [
            {"path": p, "tokens": c.tokens, "chunks": c.chunks, "cut": c.cut} for p, c in counts
        ]
        print_json({"chunk": limits.chunk, "limit": limits.limit, "items": items})
        return
    for path, count in counts:
        chunks = f" ({count.chunks} chunks of {count.chunk})" if count.chunks > 1 else ""
        note = f" (the last {count.cut:,} are cut off)" if count.cut else chunks
        out.print(f"{count.tokens:>7,} of {count.limit}  {path}{note}")


@command.command()
def add(
    context: typer.Context,
    tag: Tags,
    first: Annotated[bool, option("--first", "Put it first, not last.")] = False,
    only: Only = None,
    with_tag: WithTag = None,
    dry_run: DryRun = False,
    extension: CaptionExtensionOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Add a tag to the captions that lack it."""
    from impasto.dataset.editing.tags import add_tag

    _apply(context.obj, add_tag(tag, first=first), only, with_tag, extension, dry_run, as_json)


@command.command()
def remove(
    context: typer.Context,
    tag: Tags,
    only: Only = None,
    with_tag: WithTag = None,
    dry_run: DryRun = False,
    extension: CaptionExtensionOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Remove a tag."""
    from impasto.dataset.editing.tags import remove_tag

    _apply(context.obj, remove_tag(tag), only, with_tag, extension, dry_run, as_json)


@command.command()
def rename(
    context: typer.Context,
    old: Old,
    new: New,
    only: Only = None,
    with_tag: WithTag = None,
    dry_run: DryRun = False,
    extension: CaptionExtensionOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Rename a tag."""
    from impasto.dataset.editing.tags import rename_tag

    _apply(context.obj, rename_tag(old, new), only, with_tag, extension, dry_run, as_json)


@command.command()
def replace(
    context: typer.Context,
    old: Old,
    new: New,
    ignore_case: Annotated[bool, option("--ignore-case", "Find Cat for cat.")] = False,
    whole_words: Annotated[bool, option("--whole-words", "Not within a word.")] = False,
    regex: Annotated[bool, option("--regex", "OLD is a regular expression.")] = False,
    only: Only = None,
    with_tag: WithTag = None,
    dry_run: DryRun = False,
    extension: CaptionExtensionOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Find and replace text."""
    from impasto.dataset.editing.tags import replace_text

    edit = replace_text(old, new, ignore_case=ignore_case, whole_words=whole_words, regex=regex)
    _apply(context.obj, edit, only, with_tag, extension, dry_run, as_json)


@command.command()
def history(context: typer.Context, as_json: JsonFlag = False) -> None:
    """List the changes that can be undone, the newest first."""
    from impasto.dataset.editing.journal import changes

    past = changes(context.obj)
    if as_json:
        print_json({"changes": [asdict(change) for change in past]})
        return
    for change in past:
        when = time.strftime("%Y-%m-%d %H:%M", time.localtime(change.time))
        where = "" if change.folder == context.obj.resolve() else f", made on {change.folder}"
        out.print(f"{when}  {change.label} ({counted(change.files, 'file')}{where})")
    if not past:
        out.print(f"No change is recorded for {context.obj}.")


@command.command()
def undo(context: typer.Context, as_json: JsonFlag = False) -> None:
    """Take back the newest change, also one to masks."""
    from impasto.dataset.editing import journal

    undone = journal.undo(context.obj)
    if as_json:
        print_json(asdict(undone))
        return
    out.print(f"Undone: {undone.label} ({counted(len(undone.restored), 'file')}).")
    if undone.taken_back:
        out.print(f"What it took back is kept in {undone.taken_back}.")
    for file in undone.edited_since:
        fate = "Edited since, and left as it is" if file.exists() else "Deleted or moved since"
        out.print(f"{fate}: {file}")
    if undone.earlier_versions:
        out.print(f"What they held before the change is in {undone.earlier_versions}.")


def _chosen(
    folder: Path, only: list[str] | None, with_tag: str | None, extension: str | None
) -> "list[Item]":
    from impasto.dataset.editing.tags import has_tag
    from impasto.dataset.folders.scan import list_folder
    from impasto.dataset.folders.selection import select
    from impasto.settings.data import DataFolder

    scan = list_folder(DataFolder(path=folder, caption_extension=extension))
    if not scan.items:
        raise Refused(f"There are no pictures in {scan.root}.", "Give the folder that holds them.")
    for notice in scan.notices:
        err.print(notice)
    paths = set(select(scan, only or ["."]))
    items = [item for item in scan.items if item.name in paths]
    return [i for i in items if with_tag is None or has_tag(i.caption.as_written, with_tag)]


def _readable(items: "list[Item]") -> "list[Item]":
    for item in items:
        if item.caption_problem:
            err.print(f"Skipped {item.name}: {item.caption_problem}")
    return [item for item in items if not item.caption_problem]


def _apply(
    folder: Path,
    edit: "Edit",
    only: list[str] | None,
    with_tag: str | None,
    extension: str | None,
    dry_run: bool,
    as_json: bool,
) -> None:
    from impasto.dataset.editing.bulk import edit_captions
    from impasto.dataset.editing.locks import bulk_lock
    from impasto.settings.data import DataFolder

    # Captions are selected under the lock, so that --with-tag sees a concurrent edit's result.
    with reporting() as reporter, nullcontext() if dry_run else bulk_lock(reporter):
        paths = [item.name for item in _chosen(folder, only, with_tag, extension)]
        options = DataFolder(path=folder, caption_extension=extension)
        edited = edit_captions(options, edit, paths, dry_run=dry_run, reporter=reporter)
    if as_json:
        changed = [
            {"path": p, "before": c.before, "after": c.after} for p, c in edited.changed.items()
        ]
        skipped = [{"path": path, "problem": problem} for path, problem in edited.skipped.items()]
        print_json({"label": edit.label, "changed": changed, "skipped": skipped})
        return
    for path, problem in edited.skipped.items():
        err.print(f"Skipped {path}: {problem}")
    if dry_run:
        for path, caption in edited.changed.items():
            out.print(f"{path}\n  - {caption.before}\n  + {caption.after}")
    count = counted(len(edited.changed), "caption")
    out.print(f"{edit.label}: {count} {'would change' if dry_run else 'changed'}.")
    if edited.changed and not dry_run:
        out.print(f"To take it back: impasto captions {quoted(folder)} undo")
