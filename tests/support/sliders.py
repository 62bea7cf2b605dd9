"""The settings of sliders in tests."""

from PIL import Image

PROMPTS = ("train.method=slider", "slider.less=a pale sky", "slider.more=a dark red sky")
NO_PICTURES = ("data.folders=[]", "validation.pictures=auto")


def pairs_of(pictures):
    """Greyed copies of the pictures, as the side for less."""
    less = pictures.with_name("less")
    less.mkdir(exist_ok=True)
    for file in pictures.iterdir():
        if file.suffix != ".txt":
            Image.open(file).convert("L").save(less / file.name)
    return "train.method=slider", f"data.folders=[{{path = '{pictures}', before = '{less}'}}]"
