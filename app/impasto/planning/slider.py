"""What a slider needs of its model, its prompts and its pictures, and the values that suit it."""

from impasto.dataset.examples.training_set import TrainingSet
from impasto.models.specs import FamilySpec
from impasto.planning.forecast import needs_pairs
from impasto.settings.overrides import BadSetting, Overrides
from impasto.settings.schema import Settings

_RANK, _PAIRS_SHIFT = 4, 3


def slider_recipe(given: Settings, spec: FamilySpec) -> Overrides:
    """Return what a slider changes in the family's recipe."""
    # Size, pose and layout are settled at the noisiest levels, which logit_normal hardly draws.
    noise: Overrides = {"distribution": "uniform", "logit_mean": 0, "logit_std": 1}
    if not given.slider.has_prompts:
        # With less noise, the picture itself tells which side it is, and the strength need not.
        noise["shift"] = max(_PAIRS_SHIFT, spec.recipe.get("noise", {}).get("shift", 0))
    return {"adapter": {"rank": _RANK}, "noise": noise if spec.objective == "flow" else {}}


def check_slider(settings: Settings, spec: FamilySpec) -> None:
    """Refuse a slider that this model cannot learn, or whose two ends are not clear."""
    if spec.frame_step or needs_pairs(spec):
        does = "makes videos" if spec.frame_step else "only edits pictures"
        cause = f"A slider needs a text-to-image model, and {spec.title} {does}."
        raise BadSetting("train.method", cause, "Choose another model, or another method.")
    if settings.slider.strengths == ():
        raise BadSetting("slider.strengths", "slider.strengths is empty.", "Use -1, 0 and 1.")
    _check_folders(settings)
    if settings.slider.has_prompts or not settings.data.folders:
        _check_prompts(settings, spec)


def check_pairs(data: TrainingSet) -> None:
    """Refuse pairs that show no difference, or that have several pictures for "less"."""
    examples = (*data.train, *data.validation)
    if several := next((each for each in examples if each.references), None):
        cause = f"{several.file} has several before pictures, and a slider's pair has one."
        raise BadSetting("data.folders", cause, "Keep one for each picture.")
    if all(each.less and each.less.digest == each.digest for each in examples):
        cause = "The two pictures of every pair are the same, so there is nothing to learn."
        raise BadSetting("data.folders", cause, "Put the pictures for less in the `before` folder.")


def _check_folders(settings: Settings) -> None:
    has_prompts = settings.slider.has_prompts
    for folder in settings.data.folders:
        if folder.regularisation or folder.references:
            what = "regularisation pictures" if folder.regularisation else "further references"
            cause = f"A slider has no use for the {what} of {folder.path}."
            raise BadSetting("data.folders", cause, "Remove them.")
        if folder.before and has_prompts:
            cause = f"A slider learns from prompts or from pairs, and {folder.path} holds pairs."
            advice = "Remove the folder, or else slider.less and slider.more."
            raise BadSetting("data.folders", cause, advice)
        if not (folder.before or has_prompts):
            cause = (
                f"A slider needs two prompts or pairs, and {folder.path} has no `before` folder."
            )
            advice = "Set slider.less and slider.more, or name the pictures for less as `before`."
            raise BadSetting("data.folders", cause, advice)


def _check_prompts(settings: Settings, spec: FamilySpec) -> None:
    slider = settings.slider
    if not spec.components.text:
        cause = f"{spec.title} reads no text, so its sliders learn from pairs of pictures."
        raise BadSetting("data.folders", cause, "Add a folder with a `before` folder.")
    for key, prompt in (("slider.less", slider.less), ("slider.more", slider.more)):
        if not prompt:
            cause = f"A slider needs a prompt for each end, and {key} is empty."
            advice = "Write two, such as 'a young person' and 'an old person', or give it pairs."
            raise BadSetting(key, cause, advice)
    if slider.less.casefold().split() == slider.more.casefold().split():
        cause = "slider.less and slider.more are the same, so there is nothing to learn."
        raise BadSetting("slider.more", cause, "Let them differ in the one thing that is to slide.")
