"""Saves crops and cuts."""

from impasto.dataset.editing.save_parts import Draft, save_parts
from impasto.dataset.folders.scan import scan_folder
from impasto.settings.data import DataFolder

# The size of the photo astronaut.png, and two boxes in it.
SIZE = 512, 512
FACE, FLAG = (130, 20, 322, 212), (0, 0, 96, 192)


def source(file):
    whole = scan_folder(DataFolder(path=file.parent), parts=False)
    return next(item for item in whole.items if item.file == file)


def save(file, *drafts):
    drafts = [each if isinstance(each, Draft) else Draft(each) for each in drafts]
    return save_parts([(source(file), drafts)], "Crop")[file]
