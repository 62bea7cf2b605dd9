"""The former way to a folder of masks."""

from dataclasses import replace
from pathlib import Path

from impasto.dataset.folders import pairing
from impasto.dataset.folders.masks import Mask
from impasto.dataset.folders.scan import Scan


def read_mask_folder(scan: Scan, folder: Path | None) -> tuple[Scan, dict[str, Mask]]:
    options = scan.folder.model_copy(update={"masks": folder})
    return pairing.read_mask_folder(replace(scan, folder=options))
