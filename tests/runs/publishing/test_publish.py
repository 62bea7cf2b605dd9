import hashlib
import html
import json
import re
import shutil
from dataclasses import replace

import numpy as np
import pytest
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt
from PIL import Image
from PIL.PngImagePlugin import PngInfo
from safetensors.numpy import load_file

from impasto.dataset.media.digests import file_digest
from impasto.models.public_names import hub_id_of
from impasto.models.specs import catalog_models, family_spec
from impasto.models.tensors import read_header
from impasto.runs.checkpoints import write_checkpoint
from impasto.runs.outputs.choosing import find_checkpoint
from impasto.runs.outputs.comfyui import typed_file_name, typed_subfolder
from impasto.runs.outputs.samples import write_sample
from impasto.runs.publishing.card import as_text
from impasto.runs.publishing.details import Details, remember_details, suggest_details
from impasto.runs.publishing.licences import BASE, LICENCES, licence_of
from impasto.runs.publishing.pictures import offer_pictures, picture_at
from impasto.runs.publishing.publish import publish
from impasto.runs.starting.provenance import Picture, write_pictures
from impasto.runs.state import read_state
from impasto.settings.overrides import BadSetting
from impasto.settings.presets import write_preset
from impasto_system.errors import ImpastoError, Refused
from tests.support.publishable import grey_of, publishable_run
from tests.support.recorded_runs import describe, lora


@pytest.fixture
def run(tmp_path):
    return publishable_run(tmp_path)


def offer_of(run, step="last"):
    return offer_pictures(run, run.settings(), read_state(run), find_checkpoint(run, step))


def suggested(run):
    return suggest_details(run, run.settings(), find_checkpoint(run).metadata)


def make(run, pictures=None, share_prompts=False, step="last", folder=None, **details):
    return publish(
        find_checkpoint(run, step),
        run.settings(),
        replace(suggested(run), **details),
        offer_of(run, step).samples if pictures is None else pictures,
        folder or run.path.parent / "out",
        share_prompts,
    )


def everything_in(folder):
    files = [each for each in folder.rglob("*") if each.is_file()]
    return b"".join(str(each.relative_to(folder)).encode() + each.read_bytes() for each in files)


def test_by_default_nothing_private_is_anywhere(run, tmp_path, impasto):
    made = json.loads(impasto("publish", run.path, "--out", tmp_path / "out", "--json").stdout)
    names = {each.relative_to(made["folder"]).as_posix() for each in (tmp_path / "out").rglob("*")}
    samples = {"samples", "samples/01.png", "samples/02.png", "samples/03.png"}
    assert names == {"README.md", "cover.png", "ohwx-sd15.safetensors", *samples}
    content = everything_in(tmp_path / "out")
    assert b"secret" not in content
    assert tmp_path.name.encode() not in content
    assert grey_of(made["cover"]) == 104
    assert "a secret garden" in made["prompts"]


def test_the_options_reach_the_card_the_header_and_the_pictures(run, tmp_path, impasto):
    out = tmp_path / "out"
    options = ["--step", 2, "--name", "Moon girl", "--author", "Ann", "--licence", "CC BY-NC 4.0"]
    options += ["--trigger", "moony", "--base-model", "Pony", "--description", "Soft light"]
    options += ["--cover", run.samples / "2-ohwx on the moon.png", "--share-prompts"]
    assert "OpenRAIL-M" in impasto("publish", run.path, "--out", out, *options).stderr
    adapter, card = out / "Moon-girl.safetensors", ModelCard.load(out / "README.md").data
    assert load_file(adapter)["lora_unet_x_y.lora_up.weight"].max() == 2
    assert read_header(adapter).metadata.items() >= {
        ("modelspec.title", "Moon girl"),
        ("modelspec.author", "Ann"),
        ("modelspec.license", "CC BY-NC 4.0"),
        ("modelspec.description", "Soft light"),
        ("modelspec.trigger_phrase", "moony"),
        ("ss_sd_model_name", "Pony"),
        ("ss_optimizer", run.settings().train.optimizer),
        ("ss_lr_scheduler", run.settings().train.schedule),
    }
    assert (card.license, card.instance_prompt) == ("cc-by-nc-4.0", "moony")
    assert card.base_model == catalog_models()["sd15"].hub_id
    shown = [(each["text"], grey_of(out / each["output"]["url"])) for each in card.widget]
    assert shown[0] == ("ohwx on the moon", 202)
    assert len(shown) == 3
    digest = hashlib.sha256(adapter.read_bytes()).hexdigest()[:10]
    with Image.open(out / "cover.png") as cover:
        assert cover.info["parameters"].splitlines() == [
            "ohwx on the moon <lora:Moon-girl:1>",
            "Negative prompt: secret blur",
            "Steps: 1, Sampler: Euler, CFG scale: 5, Seed: 7, Size: 64x64, Model: Pony, "
            f'Hashes: {{"lora:Moon-girl": "{digest}"}}',
        ]
    assert suggested(run).author == "Ann"


@pytest.mark.parametrize(("chosen", "name"), [("Moon", "Moon"), ("secret_album_2", "ohwx-sd15")])
def test_a_chosen_name_is_suggested_unless_it_holds_a_folders(tmp_path, chosen, name):
    run = publishable_run(tmp_path, save={"name": chosen})
    write_preset(run.choices, {"save": {"name": chosen}})
    assert suggested(run).name == name


def test_an_embedding_is_named_after_its_word(run):
    weights = {"embedding.clip_l": np.ones((2, 3), "f4")}
    write_checkpoint(run, describe("sd15", step=4, method="embedding"), weights, {})
    made = make(run)
    assert list(load_file(made.folder / "ohwx.safetensors")) == ["ohwx"]
    assert "`embedding:ohwx`" in made.card.read_text()


def test_a_fine_tune_is_published_as_one_file(tmp_path, tiny_model):
    base = tiny_model("sd15")
    run = publishable_run(tmp_path, model={"source": str(base)})
    weights = load_file(base / "unet/diffusion_pytorch_model.safetensors")
    write_checkpoint(run, describe("sd15", step=4, method="full"), weights, {})
    made = make(run, author="Ann")
    assert read_header(*made.adapters).metadata["modelspec.author"] == "Ann"
    assert ModelCard.load(made.card).data.base_model_relation == "finetune"
    assert b"secret" not in everything_in(made.folder)


def test_both_experts_and_the_clips_are_published(tmp_path):
    run = publishable_run(tmp_path, "wan2.2-t2v-a14b", ("high_noise", "low_noise"))
    (run.samples / "4-ohwx in her secret kitchen.mp4").write_bytes(b"a clip")
    made = make(run, name="cat")
    names = ["cat-high_noise.safetensors", "cat-low_noise.safetensors"]
    assert sorted(each.name for each in made.folder.glob("*.safetensors")) == names
    card = ModelCard.load(made.card)
    assert all(f"({name})" in card.text for name in names)
    assert card.data.pipeline_tag == "text-to-video"
    assert (made.folder / card.data.widget[0]["output"]["url"]).read_bytes() == b"a clip"


@pytest.mark.parametrize(
    "text",
    ["<b>a</b> [b](c) ![d](e)", "# *a* _b_ `c` ~~d~~ &amp;", "---", "1. a", "+ a", r"a\*b \(c\)"],
)
def test_markdown_shows_text_as_it_was_typed(text):
    rendered = MarkdownIt("commonmark").enable("strikethrough").render(as_text(text))
    assert rendered == f"<p>{html.escape(text)}</p>\n"


def test_text_cannot_add_to_the_front_matter(run):
    text = "a: 'b\"\n---\nlicense: mit\x00\u2028#"
    card = ModelCard.load(make(run, triggers=text, description=text, name=text).card)
    assert card.data.license == "creativeml-openrail-m"
    assert card.data.instance_prompt == "a: 'b\" --- license: mit #"
    assert "<hr" not in MarkdownIt().render(card.text)


@pytest.mark.parametrize("model", catalog_models().values(), ids=catalog_models())
def test_each_base_licence_has_an_id_or_a_name_and_a_link(model):
    entries = licence_of(BASE, model).entries
    if re.search("Commercial|[CK]ommunity|Fair AI", model.licence):
        assert entries["license"] == "other"
        assert re.fullmatch(r"[a-z0-9-]+", entries["license_name"])
        assert entries["license_link"].endswith(model.hub_id)
    else:
        assert LICENCES[entries["license"]] == model.licence


@pytest.mark.parametrize(("family", "licence"), [("z-image", "mit"), ("flux1", BASE)])
def test_a_remembered_licence_gives_way_to_a_strict_base(tmp_path, family, licence):
    run = publishable_run(tmp_path, family)
    remember_details(run, Details("a", author="Ann", licence="mit"), chose_licence=True)
    remember_details(run, Details("a", author="Bo"), chose_licence=False)
    details = suggested(run)
    assert (details.author, details.licence) == ("Bo", licence)


def test_a_later_releases_memory_is_left_alone(run, home):
    later = '{"format": 2, "author": "Ann"}'
    (home / "publishing.json").write_text(later)
    remember_details(run, Details("a", author="Bo"), chose_licence=True)
    assert ((home / "publishing.json").read_text(), suggested(run).author) == (later, "")


def test_no_training_photo_can_be_shown(run, tmp_path):
    photo = tmp_path / "secret album/photo.png"
    write_pictures(run, [Picture(folder=0, path="x", digest=file_digest(photo), caption="")])
    for path in (photo, shutil.copyfile(photo, tmp_path / "copy.png")):
        with pytest.raises(Refused, match="training photos"):
            picture_at(path, offer_of(run), run, run.settings())


def test_samples_that_start_from_a_training_photo_are_not_offered(tmp_path):
    run = publishable_run(tmp_path, sample={"picture": str(tmp_path / "secret album/photo.png")})
    made = make(run)
    assert (made.cover, list(made.folder.rglob("*.png"))) == (None, [])
    with pytest.raises(Refused, match="start from one of your training photos"):
        picture_at(run.samples / "4-ohwx on the moon.png", offer_of(run), run, run.settings())


def test_a_picture_from_elsewhere_loses_its_metadata(run, tmp_path):
    chunks = PngInfo()
    chunks.add_text("workflow", "C:/Users/secret")
    Image.new("RGB", (64, 64), (9, 9, 9)).save(tmp_path / "secret.png", pnginfo=chunks)
    own = picture_at(tmp_path / "secret.png", offer_of(run), run, run.settings())
    made = make(run, [own], share_prompts=True)
    assert grey_of(made.cover) == 9
    assert b"secret" not in everything_in(made.folder)


def test_the_test_benchs_pictures_of_that_step_are_offered(run):
    for stem in ("step-000004-x0.5-a", "step-000004-x0-a", "step-000002-x1-a", "base-a"):
        text = "a fox <lora:lora:0.5>\nNegative prompt: \nSteps: 3"
        write_sample(run.bench, stem, np.zeros((1, 64, 64, 3), "u1"), None, text)
    (tried,) = offer_of(run).tries
    assert (tried.file.stem, tried.prompt, tried.strength) == ("step-000004-x0.5-a", "a fox", "0.5")
    card = make(run, [tried, *offer_of(run).samples]).card.read_text()
    assert as_text("drawn at strength 0.5 and 1.") in card


def test_another_steps_samples_are_said_to_be_that(run):
    write_checkpoint(run, describe("sd15", step=5), lora(5), {})
    made = make(run)
    assert "drawn at step 4" in made.card.read_text()
    assert b"<lora:" not in made.cover.read_bytes()


def test_nothing_is_replaced_and_a_failure_leaves_nothing(run, tmp_path):
    before = everything_in(make(run).folder)
    with pytest.raises(Refused, match="not empty"):
        make(run, name="other")
    assert everything_in(tmp_path / "out") == before
    with pytest.raises(Refused, match="among your training photos"):
        make(run, folder=tmp_path / "secret album/out")
    (run.samples / "4-a secret garden.png").write_bytes(b"damaged")
    with pytest.raises(ImpastoError, match="garden"):
        make(run, folder=tmp_path / "second")
    assert not (tmp_path / "second").exists()


@pytest.mark.parametrize(
    ("key", "text"),
    [("name", " ?. "), ("author", "a" * 101), ("licence", "mine"), ("base_model", r"C:\a\b")],
)
def test_bad_details_name_their_field(key, text):
    with pytest.raises(BadSetting) as caught:
        replace(Details("a"), **{key: text}).checked()
    assert caught.value.key == key


@pytest.mark.parametrize(
    ("source", "hub_id"),
    [
        ("black-forest-labs/FLUX.1-dev", "black-forest-labs/FLUX.1-dev"),
        ("ann/my-wife", None),
        ("/home/ann/flux1-dev.safetensors", "black-forest-labs/FLUX.1-dev"),
        ("/hub/models--ann--my-wife/snapshots/0a/one.safetensors", None),
        ("/hub/models--ann--my-wife/snapshots/0a", None),
        ("/models--black-forest-labs--FLUX.1-dev/snapshots/0a/a", "black-forest-labs/FLUX.1-dev"),
        ("/home/ann/flux1-dev-with-my-wife.safetensors", None),
    ],
)
def test_only_a_public_base_model_is_named(source, hub_id):
    assert hub_id_of(source, family_spec("flux1")) == hub_id


def test_send_takes_a_name_and_a_subfolder(run, tmp_path, impasto):
    (tmp_path / "ComfyUI/models/loras").mkdir(parents=True)
    options = ["--comfyui", tmp_path / "ComfyUI", "--name", "Cat v1.5", "--subfolder", r"my\pets"]
    impasto("send", run.path, "--step", 2, *options)
    assert "already exists" in impasto("send", run.path, *options, status=2).stderr
    sent = tmp_path / "ComfyUI/models/loras/my/pets/Cat v1.5.safetensors"
    assert read_header(sent).metadata["ss_steps"] == "2"


@pytest.mark.parametrize("text", ["..", "a/../..", "/etc", r"C:\a", r"\\host\share", "a?"])
def test_a_name_or_a_subfolder_cannot_lead_outside(text):
    for read in (typed_file_name, typed_subfolder):
        with pytest.raises(BadSetting):
            read(text)


def test_an_author_stays_in_the_project(run, tmp_path):
    (tmp_path / "project/runs").mkdir(parents=True)
    (tmp_path / "project/project.json").touch()
    inside = publishable_run(tmp_path / "project/runs")
    remember_details(inside, Details("a", author="Ann"), chose_licence=False)
    assert (suggested(inside).author, suggested(run).author) == ("Ann", "")


def test_a_private_repository_is_named_nowhere(tmp_path, impasto):
    run = publishable_run(tmp_path, model={"source": "secret-ann/secret-model"})
    impasto("publish", run.path, "--out", tmp_path / "out")
    impasto("export", run.path, "--out", tmp_path / "out/exported.safetensors")
    files = [file for file in (tmp_path / "out").rglob("*") if file.is_file()]
    assert {file.suffix for file in files} == {".md", ".png", ".safetensors"}
    assert not [file.name for file in files if b"secret" in file.read_bytes()]


@pytest.mark.parametrize(
    ("count", "strengths", "said"),
    [
        (0, [], None),
        (1, [], "on top of 1 other LoRA, at strength 1"),
        (3, [0.5, 0, -1], "on top of 2 other LoRAs, at strength 0.5 and -1"),
    ],
)
def test_the_card_counts_the_loras_underneath_and_names_none(tmp_path, count, strengths, said):
    loras = [str(tmp_path / f"secret-{number}.safetensors") for number in range(count)]
    make(publishable_run(tmp_path, model={"loras": loras, "lora_strengths": strengths}))
    card = (tmp_path / "out" / "README.md").read_text("utf-8")
    assert said in card if said else "on top of" not in card
    assert b"secret" not in everything_in(tmp_path / "out")
