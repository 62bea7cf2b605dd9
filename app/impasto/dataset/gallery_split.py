"""The held-out pictures of a gallery: choosing them, and saying where each picture stands."""

from pathlib import Path

from impasto.dataset.gallery import Entry, Gallery, by_folder
from impasto.dataset.split_choices import SplitChoice, set_split_choice


def choose(gallery: Gallery, entries: list[Entry], choice: SplitChoice | None) -> list[Entry]:
    """Store the choice and return the entries with it, unless it would get a run refused."""
    changed = [entry._replace(split_choice=choice) for entry in entries]
    # A split that is refused already may take several steps to mend.
    if choice and not gallery.split_problem:
        gallery.held_out_with(changed)
    for root, paths in by_folder(entries).items():
        set_split_choice(Path(root), paths, choice)
    return changed


def standing(gallery: Gallery, entry: Entry) -> str:
    """Which side of the split a picture is on in a new run, and why."""
    if gallery.split_problem:
        return gallery.split_problem
    if entry.split_choice == "always_train":
        return "Always trained on, by your choice."
    if entry.split_choice == "hold_out":
        if gallery.validation_pictures == 0:
            return "Chosen to be held out, but trained on while validation.pictures is 0."
        return "Held out of training, by your choice."
    if not gallery.is_held_out(entry):
        return "Trained on."
    if any(each.split_choice == "hold_out" and each.can_be_held_out for each in gallery.entries):
        return "Held out of training, as a copy of one that you chose."
    return "Held out of training, to measure progress."
