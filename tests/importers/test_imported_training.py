"""What an imported config trains on. The right values are read from each trainer's source."""

import json
from collections import Counter

import numpy as np
import pytest
from PIL import Image

from impasto.dataset.editing.bulk import edit_captions
from impasto.dataset.editing.tags import add_tag
from impasto.dataset.examples.frames import read_framed_mask
from impasto.settings.data import DataFolder
from impasto.settings.form import SettingsForm
from impasto.settings.prompts import PromptLine, parse_prompt
from impasto_system.errors import Refused
from tests.support.imported import FLUX, SD15, SDXL
from tests.support.pictures import put


def test_kohya_reads_its_folders_names_its_own_way(kohya, tmp_path):
    names = ["10_1950 pinup/a", "02_zxqv_man/b", "3/c", "0_off/d", "plain/e", "f", "3/4_deep/g"]
    for name in [*names, "1_auto/i"]:
        put(tmp_path / f"img/{name}.png")
    put(tmp_path / "img/02_zxqv_man/h.png", caption="its own\nsecond line")
    put(tmp_path / "img/02_zxqv_man/j.png", caption="\n")
    put(tmp_path / "img/3/scan.tiff")
    (tmp_path / "img/7_empty").mkdir()
    run = kohya(train_data_dir="img")
    captions = {"a": "1950 pinup", "b": "zxqv_man", "c": "", "h": "its own", "i": "auto", "j": ""}
    assert run.captions == {name: {text} for name, text in captions.items()}
    assert run.seen() == {"a": 10, "b": 2, "c": 3, "h": 2, "i": 1, "j": 2}
    assert run.imported.differences == []


def test_in_a_data_set_file_a_folders_name_means_nothing(kohya, tmp_path):
    put(tmp_path / "10_dataset/a.png")
    put(tmp_path / "10_dataset/b.png", caption="a dog")
    put(tmp_path / "4_uploads/c.png")
    put(tmp_path / "unused/d.png")
    first = {"image_dir": "10_dataset", "class_tokens": "zxqv dog", "num_repeats": 3}
    unused = {"image_dir": "unused", "num_repeats": 0}
    run = kohya(first, {"image_dir": "4_uploads"}, first, unused, dataset_repeats=2)
    assert run.captions == {"a": {"zxqv dog"}, "b": {"a dog"}, "c": {""}}
    assert run.seen() == {"a": 3, "b": 3, "c": 2}


def test_kohya_reads_only_the_extension_that_it_is_told(kohya, tmp_path):
    put(tmp_path / "img/1_fox/a.png", caption="never read")
    put(tmp_path / "img/1_fox/b.png").with_suffix(".caption").write_text("read")
    run = kohya(train_data_dir="img", caption_extension="")
    assert run.captions == {"a": {"fox"}, "b": {"read"}}
    assert "The caption files of 1 picture are not read" in run.said


@pytest.mark.parametrize(
    ("caption", "options", "texts"),
    [
        ("a fox", {"caption_prefix": "zxqv,", "caption_suffix": "4k"}, {"zxqv, a fox 4k"}),
        ("a, b", {"caption_prefix": "z,", "shuffle_caption": True, "keep_tokens": 1},
         {"z, a, b", "z, b, a"}),
        ("z, y ||| a, b ||| end", {"shuffle_caption": True, "keep_tokens_separator": "|||"},
         {"z, y, a, b, end", "z, y, b, a, end"}),
        ("z ||| a", {"keep_tokens_separator": "|||"}, {"z ||| a"}),
        ("a, b; c", {"shuffle_caption": True, "caption_separator": ";"}, {"a, b, c", "c, a, b"}),
        ("a;;;b, c", {"shuffle_caption": True, "secondary_separator": ";;;"}, {"a,b, c", "c, a,b"}),
        ("{red|blue} {{fox}}\na dog", {"enable_wildcard": True},
         {"red {fox}", "blue {fox}", "a dog"}),
        ("{red|blue} fox", {}, {"{red|blue} fox"}),
    ],
)  # fmt: skip
def test_kohyas_caption_options(kohya, tmp_path, caption, options, texts):
    put(tmp_path / "img/a.png", caption=caption)
    put(tmp_path / "other/b.png", caption="x, y")
    run = kohya({"image_dir": "img"} | options, {"image_dir": "other"})
    assert run.captions == {"a": texts, "b": {"x, y"}}
    assert run.imported.differences == []


def test_kohyas_metadata_lists_the_pictures_and_captions(kohya, tmp_path):
    for name in ("a", "sub/b", "unlisted"):
        put(tmp_path / f"img/{name}.png", caption="not this")
    rows = {"a": {"caption": "a fox", "tags": "snow"}, "D:\\old\\sub\\b.png": {"tags": "dog"}}
    (tmp_path / "meta.json").write_text(json.dumps(rows))
    run = kohya(train_data_dir="img", in_json="meta.json", dataset_repeats=2)
    assert run.captions == {"a": {"a fox,snow"}, "b": {"dog"}}
    assert run.seen() == {"a": 2, "b": 2}


def test_kohyas_rows_may_name_pictures_that_lie_elsewhere(kohya, tmp_path):
    files = put(tmp_path / "img/a.png"), put(tmp_path / "img/sub/b.png"), "/gone/c.png"
    rows = (json.dumps({"image_path": str(file), "caption": "a fox"}) for file in files)
    put(tmp_path / "lists/rows.jsonl", "\n".join(rows).encode())
    run = kohya({"metadata_file": "lists/rows.jsonl"})
    assert run.captions == {"a": {"a fox"}, "b": {"a fox"}}
    assert run.imported.differences == ["1 picture of rows.jsonl cannot be found."]


def test_each_data_set_keeps_its_resolution_repeats_and_mirroring(kohya, tmp_path):
    put(tmp_path / "img/a.png", caption="a fox")
    subset = {"image_dir": "img"}
    run = kohya(
        data_sets=[
            {"resolution": 64, "subsets": [subset | {"num_repeats": 3, "flip_aug": True}]},
            {"resolution": 128, "subsets": [subset | {"caption_dropout_rate": 0.5}]},
        ]
    )
    small, large = run.examples
    assert np.prod(large.framing.bucket) > 3 * np.prod(small.framing.bucket)
    assert (small.repeats, small.flip, small.caption_dropout) == (3, True, 0)
    assert (large.repeats, large.flip, large.caption_dropout) == (1, False, 0.5)


def white_on_the_left(path):
    path.parent.mkdir(exist_ok=True)
    image = Image.new("L", (96, 64))
    image.paste(255, (0, 0, 48, 64))
    image.save(path)


def test_masks_are_those_that_the_trainer_would_use(kohya, toolkit, onetrainer, tmp_path):
    put(tmp_path / "img/a.png", caption="a fox")
    white_on_the_left(tmp_path / "masks/a.png")

    def corners(run):
        mask = np.array(read_framed_mask(run.examples[0]))
        return mask[0, 0], mask[0, -1]

    subset = {"image_dir": "img", "conditioning_data_dir": "masks"}
    assert corners(kohya(subset, masked_loss=True)) == (255, 0)
    assert corners(toolkit({"mask_path": "masks"})) == (255, 0)
    assert corners(toolkit({"mask_path": "masks", "invert_mask": True})) == (0, 255)
    white_on_the_left(tmp_path / "img/a-masklabel.png")
    assert corners(onetrainer({}, masked_training=True)) == (255, 0)
    for run in (onetrainer({}), toolkit({"invert_mask": True}), kohya({"image_dir": "img"})):
        assert corners(run) == (255, 255)


def test_ai_toolkits_captions(toolkit, tmp_path):
    given = {
        "a": None,
        "b": " \n",
        "c": "[name] and [trigger]",
        "d": "zxqvs",
        "e": "Zxqv",
        "f": "x",
    }
    for name, caption in given.items():
        put(tmp_path / f"img/5_close/{name}.png", caption=caption)
    put(tmp_path / "reg/g.png", caption="a man")
    own = {"default_caption": "a photo", "caption_dropout_rate": 0.1}
    run = toolkit(own, {"folder_path": "reg", "is_reg": True}, trigger_word="zxqv")
    texts = ["zxqv a photo", "zxqv a photo", "zxqv and zxqv", "zxqvs", "zxqv Zxqv", "zxqv x"]
    assert list(run.captions.values()) == [{text} for text in (*texts, "a man")]
    assert [each.dropped_caption for each in run.examples] == [*["zxqv"] * 6, ""]
    assert run.imported.differences == []


def test_ai_toolkits_pictures_and_repeats(toolkit, tmp_path):
    for name in ("5_close/a.png", "2_far/b.png", "c.bmp", "_controls/a.depth.png"):
        put(tmp_path / "img" / name)
    put(tmp_path / "more/d.png")
    run = toolkit({"num_repeats": 3}, {"folder_path": "more", "flip_x": True})
    assert run.seen() == {"a": 3, "b": 3, "d": 2}
    assert run.captions == {name: {""} for name in "abd"}


def test_ai_toolkits_list_of_pictures(toolkit, tmp_path):
    listed = {str(put(tmp_path / "img/a.png")): {"caption": "a fox"}}
    put(tmp_path / "img/b.png")
    (tmp_path / "list.json").write_text(json.dumps(listed))
    assert toolkit({"dataset_path": "list.json"}).captions == {"a": {"a fox"}}


def test_onetrainers_prompt_sources(onetrainer, tmp_path):
    put(tmp_path / "img/red fox.png", caption="a; b\nc")
    put(tmp_path / "img/sub/passed over.png")
    (tmp_path / "prompts.txt").write_text("one\n\ntwo\n")
    shuffled = {"enable_tag_shuffling": True, "tag_delimiter": ";", "keep_tags_count": 0}
    run = onetrainer(
        {"text": shuffled},
        {"text": {"prompt_source": "filename"}},
        {"text": {"prompt_source": "concept", "prompt_path": "prompts.txt"}},
    )
    texts = [{"a; b", "b; a", "c"}, {"red fox"}, {"one", "two"}]
    assert [set(each.captions) for each in run.examples] == texts


@pytest.mark.parametrize(
    ("concept", "count"),
    [
        ({"balancing": 0.1}, 2),
        ({"balancing": 1.5}, 30),
        ({"balancing": 5, "balancing_strategy": "SAMPLES"}, 5),
        ({"balancing": 0.1, "type": "PRIOR_PREDICTION"}, 2),
        ({"balancing": 0}, 0),
    ],
)
def test_onetrainers_balancing(onetrainer, tmp_path, concept, count):
    put(tmp_path / "img/own.png")
    for number in range(20):
        put(tmp_path / f"class/{number}.png")
    run = onetrainer({"balancing": 3}, {"path": "class"} | concept)
    epochs = [run.seen(epoch) for epoch in range(20 if count == 2 else 4)]
    assert {(seen["own"], seen.total() - 3) for seen in epochs} == {(3, count)}
    all_told = sum(epochs, Counter())
    assert {all_told[str(number)] for number in range(20)} == {len(epochs) * count // 20}


def test_onetrainer_draws_one_resolution_for_each_sample(onetrainer, tmp_path):
    for name in "abcd":
        put(tmp_path / f"img/{name}.png")
    assert onetrainer({}, resolution="64,128").seen().total() == 4


STACK, BLOCK = r"\w+", r"\w+\.\d+"
DOUBLE, SINGLE = "transformer_blocks", "single_transformer_blocks"


@pytest.mark.parametrize(
    ("arch", "kwargs", "form", "layers"),
    [
        ("flux", {"only_if_contains": ["transformer.transformer_blocks."]}, STACK, {DOUBLE}),
        ("flux", {"ignore_if_contains": ["transformer.transformer_blocks."]}, STACK, {SINGLE}),
        ("flux", {"only_if_contains": ["blocks.7.proj_out", "blocks.20.proj_out"]}, ".*",
         {f"{SINGLE}.7.proj_out", f"{SINGLE}.20.proj_out"}),
        ("chroma", {"only_if_contains": ["double_blocks.3."]}, BLOCK, {f"{DOUBLE}.3"}),
        ("flux2_klein_4b", {"ignore_if_contains": ["double_blocks"]}, STACK, {SINGLE}),
        ("ideogram4", {"only_if_contains": ["33.attention.qkv"]}, ".*",
         {f"layers.33.attention.to_{part}" for part in "qkv"}),
        ("minimax_h3", {"only_if_contains": ["49.attn.qkv_proj"]}, ".*",
         {f"{DOUBLE}.49.attn.to_{part}" for part in "qkv"}),
        ("flux3", {"only_if_contains": ["content_mode_blocks"]}, STACK, {"mode_blocks"}),
        ("sdxl", {"only_if_contains": ["lora_unet_mid_block"]}, STACK, {"mid_block"}),
    ],
)  # fmt: skip
def test_ai_toolkits_layer_filters(toolkit, arch, kwargs, form, layers):
    assert toolkit({}, arch=arch, model="some/model", kwargs=kwargs).layers(form) == layers


def test_ai_toolkits_shift_for_flux3_is_the_samplers(toolkit):
    model = "black-forest-labs/flux-3-image-klein-comfy"
    settings = toolkit({}, arch="flux3", model=model, train={"timestep_type": "shift"}).settings
    assert (settings.noise.distribution, settings.noise.shift) == ("uniform", 6.93)


UNET_BLOCK = r"(\w+\.\d|mid_block)\.attentions\.\d"


@pytest.mark.parametrize(
    ("model", "arguments", "form", "layers"),
    [
        (FLUX, ["train_blocks=single"], STACK, {SINGLE}),
        (FLUX, ["train_double_block_indices=none", "train_single_block_indices=1,7-8"], BLOCK,
         {f"{SINGLE}.{number}" for number in (1, 7, 8)}),
        (FLUX, ["single_dim=0", "img_attn_dim=0", "txt_attn_dim=0", "txt_mlp_dim=0"], r"ff\w*|norm",
         {"ff", "norm"}),
        (SD15, ["down_lr_weight=0,1,0,0,0,0,0,0,0,0,0,0", "mid_lr_weight=0", "up_lr_weight=zeros"],
         UNET_BLOCK, {"down_blocks.0.attentions.0"}),
        (SDXL, ["block_dims=" + ",".join("4" if n in (11, 14) else "0" for n in range(23))],
         UNET_BLOCK, {"mid_block.attentions.0", "up_blocks.0.attentions.1"}),
    ],
)  # fmt: skip
def test_kohyas_layer_choices(kohya, model, arguments, form, layers):
    assert kohya(pretrained_model_name_or_path=model, network_args=arguments).layers(form) == layers


def test_other_layer_choices(kohya, onetrainer):
    lycoris = kohya(network_module="lycoris.kohya", network_args=["preset=attn-only"])
    assert lycoris.layers(r"attn\d|$") == {"attn1", "attn2"}
    anima = kohya(
        pretrained_model_name_or_path="anima.safetensors",
        network_module="networks.lora_anima",
        network_args=["exclude_patterns=['.*attn.*']", "include_patterns=['.*cross_attn.*']"],
    )
    assert anima.layers(r"attn\d|ff") == {"attn2", "ff"}
    flux = {"model_type": "FLUX_DEV_1", "base_model_name": FLUX, "layer_filter_preset": "attn-mlp"}
    chosen = onetrainer(layer_filter="attn,ff.net,proj_mlp", **flux).layers(r"attn|ff\w*|proj_\w+")
    assert chosen == {"attn", "ff", "proj_mlp"}


def test_a_filter_that_chooses_nothing_does_not_become_every_layer(toolkit):
    with pytest.raises(Refused, match="chooses none of the layers"):
        toolkit({}, arch="flux", model=FLUX, kwargs={"only_if_contains": ["norm_out.linear"]})


@pytest.mark.parametrize(
    ("switches", "kwargs", "expert"),
    [
        ({"train_high_noise": True, "train_low_noise": False}, {}, "high_noise"),
        ({"train_high_noise": False}, {}, "low_noise"),
        ({}, {"ignore_if_contains": ["transformer_1"]}, "low_noise"),
        ({}, {}, None),
    ],
)
def test_one_expert_alone(toolkit, switches, kwargs, expert):
    more = {"model_kwargs": switches}
    run = toolkit({}, arch="wan22_14b", model="some/model", kwargs=kwargs, more=more)
    assert (run.settings.model.expert, run.settings.adapter.include) == (expert, ())


def test_ltx_keeps_its_frames_and_reports_its_sound(toolkit):
    data = {"num_frames": 25, "fps": 25, "shrink_video_to_frames": False, "do_audio": True}
    model = "Lightricks/LTX-2.3/ltx-2.3-22b-dev.safetensors"
    run = toolkit(data, arch="ltx2.3", model=model, sample={"prompts": ["a"], "num_frames": 17})
    assert run.imported.overrides["model"]["source"] == "ltx-2.3"
    assert (run.settings.data.frames, run.settings.data.fps) == (25, 25)
    assert run.settings.sample.frames == 17
    flagged = [entry.setting for entry in run.imported.entries if entry.fate == "attention"]
    assert [name for name in flagged if "audio" in name or "name_or" in name] == [
        "datasets[1].do_audio"
    ]


def test_the_first_prompts_options_become_the_runs(kohya, toolkit, tmp_path):
    (tmp_path / "prompts.txt").write_text("a fox --w 128, --h 64, --s 20. --l 7.5; --d any\n")
    sample = kohya(sample_prompts="prompts.txt").settings.sample
    assert (sample.prompts, sample.width, sample.height) == (("a fox",), 128, 64)
    assert (sample.steps, sample.guidance, sample.seed) == (20, 7.5, 0)
    entry = {"prompt": "a fox--w 128 --seed 7 --l 3 --n blur", "width": 256}
    sample = toolkit({}, sample={"samples": [entry]}).settings.sample
    assert (sample.width, sample.seed, sample.guidance) == (128, 7, 3)
    assert sample.prompts == ("a fox --n blur",)


def test_each_prompt_keeps_its_own_options(kohya, toolkit, onetrainer, tmp_path):
    (tmp_path / "prompts.txt").write_text(
        "a fox --n blurry, dark --w 128 --d 1 --l 7 --s 20\n"
        "a hare --w 256 --d 12345678901 --l 3.5 --s 8\n"
        "an owl --w 250 --s 0 --n text\n"
    )
    run = kohya(sample_prompts="prompts.txt")
    assert list(map(parse_prompt, run.settings.sample.prompts)) == [
        PromptLine("a fox", negative="blurry, dark"),
        PromptLine("a hare", width=256, seed=12345678901, guidance=3.5, steps=8),
        PromptLine("an owl", negative="text", width=256),
    ]
    (entry,) = (e for e in run.imported.entries if e.setting == "prompts[3].sample_steps")
    assert entry.fate == "changed"
    assert "--s cannot be '0'" in entry.reason
    shared = toolkit({}, sample={"prompts": ["a fox", "a hare --n own"], "neg": "blur"})
    assert shared.settings.sample.prompts == ("a fox --n blur", "a hare --n own")
    samples = [{"prompt": "a fox", "negative_prompt": "blur"}]
    assert onetrainer({}, samples=samples).settings.sample.prompts == ("a fox --n blur",)


def test_an_error_names_the_file_that_holds_the_value(kohya, tmp_path):
    (tmp_path / "prompts.json").write_text('[{"prompt": "a fox", "width": "wide"}]')
    with pytest.raises(Refused, match=r"width in prompts\.json is 'wide'"):
        kohya(sample_prompts="prompts.json")
    with pytest.raises(Refused, match=r"num_repeats in set\.toml is 'many'"):
        kohya({"image_dir": "img", "num_repeats": "many"})


@pytest.mark.parametrize("key", ["video_jsonl_file", "image_jsonl_file", "image_directory"])
def test_a_musubi_data_set_is_not_taken_for_kohyas(kohya, key):
    with pytest.raises(Refused, match="musubi-tuner"):
        kohya(data_sets=[{key: "somewhere"}])


@pytest.mark.parametrize(
    ("arch", "like"),
    [
        ("wan21:1b", "wan2.1-t2v-1.3b"),
        ("wan21:14b", "wan2.1-t2v-14b"),
        ("krea2:turbo", "krea2-turbo"),
    ],
)
def test_ai_toolkits_arch_tells_the_variant_of_a_model_that_is_not_here(toolkit, arch, like):
    assert toolkit(arch=arch, model="D:/model").imported.like == like


def test_an_option_that_sd15_lacks_shows_a_model_to_be_sdxl(kohya):
    model = {"pretrained_model_name_or_path": "D:/mix.safetensors"}
    assert kohya(**model).imported.like == "sd15"
    assert kohya(**model, cache_text_encoder_outputs=True).imported.like == "sdxl"


def test_the_report_leads_with_what_differs(kohya, impasto, tmp_path):
    put(tmp_path / "img/1_fox/a.png", caption="a fox")
    options = {"token_warmup_step": 9, "color_aug": True, "network_args": ["block_dims=2"]}
    said = kohya(train_data_dir="img", **options).imported.differences
    for statement, words in zip(
        said, ("rank of their own", "token_warmup", "color_aug"), strict=True
    ):
        assert words in statement
    command = "import", tmp_path / "config.toml", "--out", tmp_path / "new.toml", "--overwrite"
    assert json.loads(impasto(*command, "--json").stdout)["differences"] == said
    shown = " ".join(impasto(*command).stdout.split())
    assert shown.startswith(f"What will be trained differently {' '.join(said)}")
    assert shown.count("color_aug") == 1


def test_an_epochs_length_counts_only_the_pictures_that_are_trained(kohya, tmp_path):
    for name in "abc":
        put(tmp_path / f"img/2_fox/{name}.png")
    put(tmp_path / "img/2_fox/damaged.png", b"not a picture")
    assert (
        kohya(
            train_data_dir="img", max_train_epochs=2, lr_warmup_steps=0.5
        ).settings.train.warmup_steps
        == 6
    )


def test_a_reason_is_given_once(kohya):
    options = {"optimizer_type": "SGD", "learning_rate": 1e-4, "network_train_unet_only": False}
    (entry,) = (e for e in kohya(**options).imported.entries if e.setting == "learning_rate")
    assert entry.reason.count("It was tuned for SGD.") == 1


def test_a_caption_named_after_the_whole_file_is_not_the_trainers(
    kohya, toolkit, onetrainer, tmp_path
):
    put(tmp_path / "img/a.png", caption="own")
    put(tmp_path / "img/b.png")
    for name in "ab":
        (tmp_path / f"img/{name}.png.txt").write_text("a downloader's")
    for run in (kohya({"image_dir": "img"}), toolkit({}), onetrainer({})):
        assert run.captions == {"a": {"own"}, "b": {""}}
        assert "caption files of 1 picture are not read" in run.said
    extension = run.settings.data.folders[0].caption_extension
    folder = DataFolder(path=tmp_path / "img", caption_extension=extension)
    edit_captions(folder, add_tag("new"), ["a.png"])
    assert run.captions["a"] == {"own, new"}


def test_an_empty_text_in_a_subset_overrides_the_data_sets(kohya, tmp_path):
    put(tmp_path / "img/a.png", caption="a dog")
    put(tmp_path / "reg/r.png", caption="a dog")
    subsets = [{"image_dir": "img"}, {"image_dir": "reg", "is_reg": True, "caption_prefix": ""}]
    run = kohya(data_sets=[{"caption_prefix": "zxqv,", "subsets": subsets}])
    assert run.captions == {"a": {"zxqv, a dog"}, "r": {"a dog"}}


@pytest.mark.parametrize(
    ("separator", "caption", "trained"),
    [
        (". ", "f1.4 lens. night", {"f1.4 lens, night", "night, f1.4 lens"}),
        (" ", "f1.4 night", {"f1.4, night", "night, f1.4"}),
        (", ", "1,5 m, night", {"1,5 m, night", "night, 1,5 m"}),
    ],
)
def test_spaces_in_a_separator_are_kept(kohya, tmp_path, separator, caption, trained):
    put(tmp_path / "img/a.png", caption=caption)
    run = kohya({"image_dir": "img"}, shuffle_caption=True, caption_separator=separator)
    assert run.captions == {"a": trained}
    assert "Tags are split" not in run.said
    (folder,) = SettingsForm.of(run.imported.overrides).folders
    folder.set_options({"trigger": " ohwx "})
    assert (folder.overrides()["tag_separator"], folder.overrides()["trigger"]) == (
        separator,
        "ohwx",
    )


def test_kohyas_list_counts_once_and_joins_tags_with_the_separator(kohya, tmp_path):
    put(tmp_path / "img/a.png")
    (tmp_path / "list.json").write_text('{"a": {"caption": "one", "tags": "two"}}')
    subset = {"image_dir": "img", "metadata_file": "list.json"}
    run = kohya(subset, subset, shuffle_caption=True, caption_separator=";")
    assert (run.captions, run.seen()) == ({"a": {"one, two", "two, one"}}, {"a": 1})


def test_kohya_passes_over_regularisation_pictures_in_no_counted_folder(kohya, tmp_path):
    put(tmp_path / "img/2_dog/a.png")
    put(tmp_path / "reg/r.png")
    run = kohya(train_data_dir="img", reg_data_dir="reg")
    assert run.seen() == {"a": 2}
    assert "No regularisation pictures are trained" in run.said


def test_a_folder_of_another_use_inside_a_data_set_is_said_first(toolkit, tmp_path):
    put(tmp_path / "img/a.png")
    put(tmp_path / "img/reg/r.png")
    run = toolkit({}, {"folder_path": "img/reg", "is_reg": True})
    assert {each.file.stem: each.is_prior for each in run.examples} == {"a": False, "r": True}
    assert "reg has another use" in run.said
