"""The `data` table of the settings: which pictures are trained, and how they are read."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, PlainSerializer, field_validator

from impasto.settings.values import FilePath, Listed, Number, Table, Whole, setting

CaptionLines = Literal["join", "first", "random"]
MaskSource = Literal["auto", "alpha", "off"]
MAX_REPEATS = 10_000
# The whole caption is always among its variants, so a higher share would take very many of them.
MAX_TAG_DROPOUT = 0.9
EXTENSION = r"\.?[a-zA-Z0-9][\w.-]*"
# The folder keys that override a `data` setting, each with the `data` key that it overrides.
OVERRIDES = {"mask_source": "masks"} | {
    key: key
    for key in (
        "flip",
        "caption_dropout",
        "caption_lines",
        "shuffle_tags",
        "tag_dropout",
        "keep_tags",
    )
}
# Folder keys whose spaces are significant: the separator ". " does not split "f1.4".
SEPARATORS = ("tag_separator", "tag_joiner", "keep_tags_separator", "secondary_separator")


class DataFolder(Table):
    path: FilePath = Field(title="Folder", description="A folder of pictures.")
    repeats: Annotated[Number, PlainSerializer(lambda number: number)] = setting(
        1,
        "Repeats",
        "How often each picture is seen per epoch. 0.1 takes another tenth of them in each.",
        gt=0,
        le=MAX_REPEATS,
    )
    loss_weight: Number = setting(
        1.0,
        "Loss weight",
        "How much its pictures count in the loss. Unlike repeats, it adds no steps.",
        gt=0,
        le=100,
    )
    name_repeats: bool = setting(
        True, "Repeats from the name", "A folder named like 10_name multiplies the repeats."
    )
    subfolders: bool = setting(
        True, "Read subfolders", "The folders inside it are read too, to any depth."
    )
    extensions: str | None = setting(
        None,
        "File types",
        "Only files with these endings are trained, such as 'png jpg'. All, unless set.",
    )
    resolution: Whole | None = setting(
        None,
        "Resolution",
        "The one resolution of this folder, no higher than data.resolution.",
        ge=32,
        le=4096,
    )
    flip: bool | None = setting(
        None, "Mirror at random", "Mirror its pictures at random, in place of data.flip."
    )
    trigger: str | None = setting(
        None, "Trigger word", "A trigger word for this folder, in place of data.trigger."
    )
    trigger_insertion: Literal["tag", "word", "off"] = setting(
        "tag",
        "Adding the trigger",
        "How a caption that lacks the trigger word gets it. tag: first, with a comma. word: as in "
        "ai-toolkit, with no comma, for [name] too, and kept by caption dropout. off: it does not.",
    )
    masks: FilePath | None = setting(
        None, "Masks", "A folder of masks named like the pictures. A relative one starts at `path`."
    )
    mask_source: Literal["alpha", "off"] | None = setting(
        None,
        "Mask source",
        "Its masks are the transparency, or there are none, in place of data.masks.",
    )
    invert_masks: bool = setting(
        False,
        "Invert masks",
        "Black is what is learned, in the folder of masks or in the transparency.",
    )
    before: FilePath | None = setting(
        None,
        "Before the edit",
        "Edit training: a folder of the pictures before the edit, named like those in `path`, "
        "whose captions are the instructions. For a slider, those that show less. A relative one "
        "starts at `path`.",
    )
    references: Listed[FilePath] = setting(
        (),
        "Further references",
        "Folders of further pictures for each edit, of any shape, in the order in which the "
        "instructions count them. One folder may hold several, as cat_0.png and cat_1.png.",
    )
    regularisation: bool = setting(
        False,
        "Regularisation",
        "Regularization (class) images, such as other dogs beside yours. No trigger word.",
    )
    balance: bool = setting(
        True,
        "Balance",
        "Regularisation pictures are drawn as often as all the others together. "
        "Off: as often as their repeats say.",
    )
    caption_source: Literal["auto", "file", "filename", "default"] = setting(
        "auto",
        "Caption source",
        "auto: a caption file, else metadata, else the folder's name. file: only the file that "
        "ends in caption_extension, or .txt. filename: the picture's name. default: "
        "default_caption for all.",
    )
    caption_extension: str | None = setting(
        None,
        "Caption files",
        "Caption files that end so, such as .tags, come before .txt and .caption.",
    )
    caption_list: FilePath | None = setting(
        None,
        "Caption list",
        "A JSON file of sd-scripts or ai-toolkit that lists the pictures to train, with their "
        "captions. A relative one starts at `path`.",
    )
    default_caption: str = setting(
        "", "Default caption", "For pictures that have no caption of their own."
    )
    fill_blank_captions: bool = setting(
        True, "Fill blank captions", "A blank caption file gets default_caption too."
    )
    caption_prefix: str = setting("", "Caption prefix", "Put before every caption, with a space.")
    caption_suffix: str = setting("", "Caption suffix", "Put after every caption, with a space.")
    caption_lines: CaptionLines | None = setting(
        None,
        "Caption lines",
        "Which lines of a caption are trained, in place of data.caption_lines.",
    )
    caption_dropout: Number | None = setting(
        None,
        "Caption dropout",
        "The share trained with no caption, in place of data.caption_dropout.",
        ge=0,
        le=1,
    )
    wildcards: bool = setting(
        False, "Wildcards", "{red|blue} is one of the two. {{ and }} are plain braces."
    )
    shuffle_tags: bool | None = setting(
        None, "Shuffle tags", "Shuffle its tags, in place of data.shuffle_tags."
    )
    tag_dropout: Number | None = setting(
        None,
        "Tag dropout",
        "The share of its tags that is left out, in place of data.tag_dropout.",
        ge=0,
        le=MAX_TAG_DROPOUT,
    )
    keep_tags: Whole | None = setting(
        None, "Keep tags", "Leading tags that stay first, in place of data.keep_tags.", ge=0
    )
    tag_separator: str = setting(
        "", "Tag separator", "Tags are split here for shuffling and dropout. At commas, unless set."
    )
    tag_joiner: str = setting(",", "Tag joiner", "Shuffled tags are joined with this and a space.")
    keep_tags_separator: str = setting(
        "",
        "Keep-tags separator",
        "Tags before this mark, such as |||, and after a second one keep their places.",
    )
    secondary_separator: str = setting(
        "",
        "Second separator",
        "Tags joined by this, such as ;;;, are shuffled as one. It is trained as a separator.",
    )

    @field_validator("repeats", mode="wrap")
    @classmethod
    def _whole_where_it_can_be(cls, written: Any, read: Callable[[Any], float]) -> float:
        # "1.000" is a thousand in much of the world, and would be read as one.
        if isinstance(written, str) and re.fullmatch(r"\s*[1-9]\d*[.,]000\s*", written):
            raise ValueError("should be a number with no separator of thousands")
        number = read(written)
        # Keep whole repeats as ints, since 2 and 2.0 give different dataset fingerprints.
        return int(number) if number == int(number) else number

    @field_validator("extensions")
    @classmethod
    def _are_extensions(cls, written: str | None) -> str | None:
        if written is not None and not (written := " ".join(re.findall(r"\w+", written.lower()))):
            raise ValueError("should be files' endings, such as png jpg")
        return written

    @field_validator("caption_extension")
    @classmethod
    def _is_an_extension(cls, written: str | None) -> str | None:
        if written is not None and not re.fullmatch(EXTENSION, written):
            raise ValueError("should be a file's extension, such as .caption")
        return written and "." + written.lower().removeprefix(".")

    def reference_folders(self, root: Path) -> list[Path]:
        """List the `before` folder and then the further ones, for pictures that are in `root`."""
        return [root / each.expanduser() for each in (self.before, *self.references) if each]


class DataSettings(Table):
    folders: tuple[DataFolder, ...] = setting(
        (),
        "Folders",
        "The folders of pictures to learn from. Each has options of its own, such as repeats, a "
        "loss weight, a caption prefix and suffix, wildcards and tag separators.",
        aliases="dataset images concepts train_data_dir reg_data_dir regularisation num_repeats "
        "balancing caption_extension enable_wildcard loss_multiplier",
    )
    trigger: str = setting(
        "",
        "Trigger word",
        "The word that calls up what was learned. Put first in captions that lack it.",
        aliases="activation instance_token",
    )
    resolution: Whole | None = setting(
        None,
        "Resolution",
        "Pictures go into aspect ratio buckets of about this size squared.",
        aliases="vram",
        ge=32,
        le=4096,
    )
    extra_resolutions: Listed[Annotated[Whole, Field(ge=32, le=4096)]] = setting(
        (),
        "Extra resolutions",
        "Multi-resolution training: lower resolutions at which every picture is also trained.",
    )
    small_resolution: Whole | None = setting(
        None,
        "Small-copy resolution",
        "The noisiest steps, where noise hides the detail anyway, train faster on copies of this "
        "size. 0 is off. As train.quality and train.minutes choose, unless set.",
        ge=0,
        le=4096,
    )
    small_share: Number | None = setting(
        None,
        "Small-copy share",
        "The share of the steps that use data.small_resolution: 0.75 unless set.",
        gt=0,
        lt=1,
    )
    frames: Whole | None = setting(
        None,
        "Frames",
        "Video models: the most frames trained at a time, such as 33, 49 or 81.",
        aliases="num_frames target_frames",
        ge=1,
        le=257,
    )
    fps: Number | None = setting(
        None,
        "Frames per second",
        "Video models: clips are retimed to this many frames a second.",
        ge=1,
        le=120,
    )
    buckets: bool = setting(
        True,
        "Aspect ratio buckets",
        "Train pictures at about their own shape. Off: crop each to a square at its centre.",
        aliases="enable_bucket aspect_ratio_bucketing",
    )
    upscale: bool = setting(
        False,
        "Upscale small pictures",
        "Enlarge small pictures to the resolution, in place of training them at their size.",
        aliases="bucket_no_upscale",
    )
    flip: bool = setting(
        False,
        "Mirror at random",
        "Augmentation: mirror pictures at random. Bad for text and faces.",
        aliases="flip_aug random_flip flip_x",
    )
    caption_dropout: Number = setting(
        0.0,
        "Caption dropout",
        "The share of samples trained with no caption.",
        aliases="caption_dropout_rate",
        ge=0,
        le=1,
    )
    caption_lines: CaptionLines = setting(
        "join",
        "Caption lines",
        "For a caption of several lines: join them, take the first, or take one at random.",
    )
    shuffle_tags: bool = setting(
        False,
        "Shuffle tags",
        "Shuffle a caption's comma-separated tags.",
        aliases="shuffle_caption shuffle_tokens tag_shuffling",
    )
    tag_dropout: Number = setting(
        0.0,
        "Tag dropout",
        "The share of a caption's tags that is left out. Never the trigger word or the kept tags.",
        aliases="caption_tag_dropout_rate token_dropout_rate tag_dropout_probability",
        ge=0,
        le=MAX_TAG_DROPOUT,
    )
    keep_tags: Whole = setting(
        0,
        "Keep tags",
        "Keep tokens: leading tags that are never shuffled or dropped. A leading trigger stays.",
        aliases="keep_tokens keep_tags_count",
        ge=0,
    )
    tag_orders: Whole = setting(
        4,
        "Caption variants",
        "Variants of each caption, with tags shuffled or dropped. Each is encoded once and cached.",
        ge=1,
        le=64,
    )
    masks: MaskSource = setting(
        "auto",
        "Masks",
        "auto: mask files, where they exist. alpha: the pictures' transparency. off: none.",
        aliases="masked_loss masked_training alpha_mask",
    )
    unmasked_weight: Number = setting(
        0.1,
        "Unmasked weight",
        "Masked loss: how much a mask's black part still counts. 0 ignores it.",
        aliases="mask_min_value",
        ge=0,
        le=1,
    )

    @property
    def varies_tags(self) -> bool:
        return self.shuffle_tags or self.tag_dropout > 0

    def for_folder(self, folder: DataFolder) -> Self:
        """Return these settings, with the folder's own values in place of the common ones."""
        own = {ours: getattr(folder, key) for key, ours in OVERRIDES.items()}
        return self.model_copy(update={key: v for key, v in own.items() if v is not None})

    @field_validator("folders", mode="before")
    @classmethod
    def _paths_are_folders(cls, value: Any) -> Any:
        entries = value if isinstance(value, list | tuple) else [value]
        return [{"path": entry} if isinstance(entry, str | Path) else entry for entry in entries]
