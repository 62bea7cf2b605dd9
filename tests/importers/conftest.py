"""Small configs of each trainer, to which a test adds its own keys."""

import pytest
import tomlkit

from tests.support.imported import SD15, Run


@pytest.fixture
def kohya(tmp_path):
    def run(*subsets, data_sets=None, **options):
        config = {
            "pretrained_model_name_or_path": SD15,
            "network_module": "networks.lora",
            "network_train_unet_only": True,
            "resolution": "64,64",
            "enable_bucket": True,
            "caption_extension": ".txt",
        }
        if subsets or data_sets:
            document = {"datasets": data_sets or [{"subsets": list(subsets)}]}
            (tmp_path / "set.toml").write_text(tomlkit.dumps(document))
            config["dataset_config"] = "set.toml"
        return Run(tmp_path / "config.toml", config | options)

    return run


@pytest.fixture
def toolkit(tmp_path):
    def run(*data_sets, arch="sd1", model=SD15, kwargs=None, **job):
        process = {
            "type": "sd_trainer",
            "network": {"type": "lora", "network_kwargs": kwargs or {}},
            "datasets": [{"folder_path": "img", "resolution": 64} | each for each in data_sets],
            "model": {"name_or_path": model, "arch": arch} | job.pop("more", {}),
        }
        document = {"job": "extension", "config": {"name": "mine", "process": [process | job]}}
        return Run(tmp_path / "job.json", document)

    return run


@pytest.fixture
def onetrainer(tmp_path):
    def run(*concepts, **options):
        config = {
            "training_method": "LORA",
            "resolution": "64",
            "concepts": [{"path": "img"} | each for each in concepts],
        }
        return Run(tmp_path / "config.json", config | options)

    return run


@pytest.fixture
def kohya_ss(tmp_path):
    def run(**fields):
        config = {"pretrained_model_name_or_path": SD15, "LoRA_type": "Standard", "network_dim": 8}
        return Run(tmp_path / "fields.json", config | {"enable_bucket": True} | fields)

    return run
