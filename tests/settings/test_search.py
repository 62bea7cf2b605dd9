"""Labels, and finding a setting by the name that another trainer has for it."""

import pytest

from impasto.settings.fields import offered_fields, search_fields, with_labels


def found(search):
    return [field.key for field in search_fields(search)]


@pytest.mark.parametrize(
    ("search", "first"),
    [
        ("lr", "train.learning_rate"),
        ("dim", "adapter.rank"),
        ("network", "adapter.rank"),
        ("--network_alpha", "adapter.alpha"),
        ("cfg", "sample.guidance"),
        ("quantiz", "memory.weights"),
        ("quantisation", "memory.weights"),
        ("fp8_base", "memory.weights"),
        ("block swap", "memory.stream"),
        ("blocks_to_swap", "memory.stream"),
        ("layer_offload_fraction", "memory.stream"),
        ("max_train_epochs", "train.epochs"),
        ("text_encoder_lr", "train.text_learning_rate"),
        ("lr_scheduler", "train.schedule"),
        ("keep_tokens", "data.keep_tags"),
        ("num_repeats", "data.folders"),
        ("prodigy", "train.optimizer"),
    ],
)
def test_the_best_match_comes_first(search, first):
    assert found(search)[0] == first


def test_words_match_from_their_start_and_a_key_only_itself():
    assert {"device.memory_gib", "memory.stream", "memory.weights"} <= set(found("VRAM"))
    assert "data.shuffle_tags" not in found("rate")  # It mentions "comma-separated".
    assert found("train.steps") == ["train.steps"]
    assert found("") == list(offered_fields())


def test_no_two_settings_share_a_label():
    assert len({field.label for field in offered_fields().values()}) == len(offered_fields())


def test_labels_replace_keys_but_not_the_users_text():
    assert with_labels("adapter.rank cannot be 'train.steps'. Set data.folders.repeats.") == (
        "Rank cannot be 'train.steps'. Set Repeats."
    )
    paths = r"There is no /a/model.vae, data.masks/b, C:\save.name or model.vae.bin."
    assert with_labels(paths) == paths
