import numpy as np
from PIL import Image

from tests.support.random_captioners import IMAGENET_SUBJECT, SUBJECT, save_masker


def test_one_of_a_group_is_masked_by_its_place_or_by_a_box(impasto, tmp_path):
    (folder := tmp_path / "data").mkdir()
    group = Image.new("RGB", (4000, 2000), (10, 20, 90))
    # The last two of the three touch.
    for left, right in ((200, 1000), (1600, 2600), (2600, 3600)):
        group.paste(SUBJECT, (left, 400, right, 1800))
    exif = Image.Exif()
    exif[0x112] = 6
    group.rotate(90, expand=True).save(folder / "a.png", exif=exif, compress_level=1)
    mask = ["mask", folder, "--model", save_masker(tmp_path / "m.onnx", IMAGENET_SUBJECT)]

    def masked():
        with Image.open(folder / "a-masklabel.png") as found:
            return (np.asarray(found.resize((40, 20)))[10, [6, 21, 31]] > 128).tolist()

    impasto(*mask, "--subject", "right")
    assert masked() == [False, True, True]
    box = ["--box", "1500,300,2600,1900"]
    assert "one picture" in impasto(*mask, *box, status=2).stderr
    assert "--overwrite" in impasto(*mask, "a.png", *box, status=2).stderr
    again = [*mask, "a.png", "--overwrite"]
    assert "outside the picture" in impasto(*again, "--box", "0,0,900,2100", status=2).stderr
    assert "no subject" in impasto(*again, "--box", "0,0,900,300", status=2).stderr
    impasto(*again, *box)
    assert masked() == [False, True, False]
    impasto("captions", folder, "undo")
    assert masked() == [False, True, True]
