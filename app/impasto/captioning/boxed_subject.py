"""Masks the subject in a box, by showing the model nothing else. This parts people who touch."""

import io
import uuid

from PIL import Image

from impasto.captioning.job import start_job
from impasto.captioning.request import MaskRequest
from impasto.dataset.editing.painting import Painting, require_place_for_mask
from impasto.dataset.editing.subjects import Subjects
from impasto.dataset.folders.fitting import misfit
from impasto.dataset.folders.masks import mask_path
from impasto.dataset.folders.named_files import read_named
from impasto.dataset.media.formats import names_media
from impasto.dataset.media.headers import Box
from impasto.dataset.media.parts import Crop
from impasto.dataset.media.pictures import within
from impasto.models.hub import client
from impasto_system.actions import action
from impasto_system.errors import Refused
from impasto_system.files import write_atomically
from impasto_system.home import data_folder
from impasto_system.progress import Reporter

# The models stretch any picture to a square of about this size.
_SIDE = 1024
_LEAST_SIDE = 64
_POLL_SECONDS = 0.1


def mask_box(request: MaskRequest, box: Box, reporter: Reporter) -> str:
    """Write the mask of the request's one picture, and return that picture's name."""
    (name,) = request.files or ()
    root = request.folder.expanduser().absolute()
    if not names_media(name):
        raise Refused(f"{name} is not a picture.", "Name one picture in the folder.")
    (item,) = read_named([root / name], "picture", None, reporter)
    assert item.source_size
    crop = Crop(box, item.source_size)
    if refusal := misfit(crop, item.source_size, None):
        raise Refused(refusal.cause.replace("The crop", "The box"), refusal.advice)
    if item.mask_name and request.mode == "missing":
        replacing = action("replace it", "option", "--overwrite")
        raise Refused(f"{name} has a mask already.", "", replacing)
    require_place_for_mask(item.file)
    painting = Painting.of(item.file, item.source_size, None)
    size = painting.mask.size
    picture = item.read(size).resize(size)
    painting.replace(subject_in(picture, crop.box_at(size), request.model, reporter, request.cpu))
    painting.save(root, item.file)
    return name


def subject_in(
    picture: Image.Image, box: Box, model: str | None, reporter: Reporter, cpu: bool = False
) -> Image.Image:
    """Return a mask of the picture's size. No file of the user's is written."""
    part = picture.crop(box)
    width, height = (max(_LEAST_SIDE, side) for side in within(part.size, _SIDE))
    found = _mask_of(part.resize((width, height)), model, cpu, reporter)
    if found is None or not (kept := Subjects(found).without_intruders()).getbbox():
        raise Refused("The model sees no subject there.", "Leave a little room around it.")
    mask = Image.new("L", picture.size)
    mask.paste(kept.resize(part.size, Image.Resampling.BILINEAR), box[:2])
    return mask


def _mask_of(
    picture: Image.Image, model: str | None, cpu: bool, reporter: Reporter
) -> Image.Image | None:
    """Run a mask job on a scratch file. A job chooses the device, and survives its crash."""
    file = data_folder() / "captioning" / "boxes" / f"{uuid.uuid4().hex}.png"
    picture.save(content := io.BytesIO(), "PNG", compress_level=1)
    write_atomically(file, content.getvalue(), durable=False)
    job = start_job(MaskRequest(folder=file.parent, files=(file.name,), model=model, cpu=cpu))
    try:
        while not (status := job.wait(_POLL_SECONDS)).outcome:
            if status.stage == client.STAGE:
                reporter.progress(status.stage, status.done, status.total)
            else:
                reporter.progress("Finding the subject")
        if status.error:
            raise status.error
        if not status.written:
            return None
        with Image.open(mask_path(file)) as mask:
            return mask.convert("L")
    finally:
        job.cancel()
        job.wait()
        for scratch in (mask_path(file), file):
            scratch.unlink(missing_ok=True)
