"""Makes an imported config's folders mean here what they meant to the other trainer."""

from pathlib import Path

from impasto.catalog.families import FamilySpec
from impasto.dataset.notices import counted
from impasto.dataset.scan import Item, list_folder, repeats_and_subject
from impasto.settings.data import MAX_REPEATS
from impasto.settings.importers.conversion import Choice, Conversion, Folder
from impasto_common.errors import Refused


def fit_folders(conversion: Conversion, spec: FamilySpec) -> int | None:
    """Returns how many pictures an epoch shows, if all the folders are here."""
    _merge_twins(conversion)
    own: list[int | None] = []
    for folder in conversion.folders:
        items = _items(folder)
        repeats = _fit_repeats(folder)
        _fit_caption(conversion, folder, items)
        if "before" in folder.options and not (spec.source and spec.source.kind == "before"):
            reason = f"{spec.title} cannot learn from pairs of pictures."
            conversion.mark(folder.options.pop("before").sources, "attention", reason)
        if not folder.reads_subfolders and any("/" in item.path for item in items):
            reason = f"Impasto also trains on the pictures in the sub-folders of {folder.path}."
            conversion.mark([folder.source], "attention", reason)
        if "regularisation" not in folder.options:
            own.append(repeats * sum(item.repeats for item in items) or None)
    if not own or None in own:
        return None
    # Regularisation pictures are drawn as often as all the others.
    return sum(filter(None, own)) * (1 if len(own) == len(conversion.folders) else 2)


def _merge_twins(conversion: Conversion) -> None:
    """A folder is named once for each of its resolutions, and those have been gathered."""
    firsts: dict[str, Folder] = {}
    for folder in conversion.folders:
        if firsts.setdefault(folder.path, folder) is not folder:
            choices = [*folder.options.values(), *filter(None, [folder.caption])]
            names = [folder.source, *(name for choice in choices for name in choice.sources)]
            own = [name for name in names if name.startswith(folder.source.rpartition(".")[0])]
            conversion.mark(own, "changed", "The folder is named once, with its first options.")
    conversion.folders = list(firsts.values())


def _items(folder: Folder) -> tuple[Item, ...]:
    path, choice = Path(folder.path), folder.options.get("caption_extension")
    extension = choice.value if choice else None
    try:
        return list_folder(path, caption_extension=extension).items if path.is_absolute() else ()
    except (Refused, ValueError):
        return ()


def _fit_repeats(folder: Folder) -> int:
    """Here a name like 10_cat multiplies the repeats. There it is the repeats, or means nothing."""
    if (choice := folder.options.pop("repeats", None)) is None:
        return 1
    from_name, _ = repeats_and_subject([Path(folder.path).name])
    repeats = min(MAX_REPEATS, max(1, round(choice.value / from_name)))
    note, seen = "", repeats * from_name
    if from_name > 1 or seen != choice.value:
        why = f", since Impasto multiplies by the {from_name} in the folder's name" * (
            from_name > 1
        )
        still = "still " * (seen == choice.value)
        note = f"Each picture is {still}seen {counted(seen, 'time')} an epoch{why}."
    folder.options["repeats"] = Choice(repeats, choice.sources, note)
    return repeats


def _fit_caption(conversion: Conversion, folder: Folder, items: tuple[Item, ...]) -> None:
    """A trigger word is the whole caption of a picture that has none, but is added to others."""
    if (caption := folder.caption) is None:
        return
    _, subject = repeats_and_subject([Path(folder.path).name])
    bare = [item for item in items if not item.caption_name]
    if subject == caption.value:
        conversion.mark(caption.sources, "carried", "The folder's name gives the same caption.")
    elif items and not bare:
        conversion.mark(caption.sources, "idle")
    elif (
        items and len(bare) == len(items) and not {"regularisation", "trigger"} & {*folder.options}
    ):
        folder.options["trigger"] = caption
    else:
        reason = "Pictures with no caption file do not get this one. Write it in a .txt for each."
        conversion.mark(caption.sources, "attention", reason)
