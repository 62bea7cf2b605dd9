from impasto.settings.preferences import load_preferences
from tests.model_files import write_hollow


def test_a_folder_is_added_and_its_model_is_chosen(open_window, remember, tmp_path):
    shapes = {"head.modulation": [1], "patch_embedding.weight": [1536, 16]}
    file = write_hollow(tmp_path / "models" / "diffusion_models" / "mine.safetensors", shapes)
    remember()
    window = open_window(HF_HOME=str(tmp_path / "hf"))
    window.click("Train")
    window.choose("Choose a model", "Add ComfyUI's or another folder of models…")
    window.give_path(tmp_path / "models")
    window.see("Models found: 1.")
    window.choose("Choose a model", "My models")
    window.click("Wan 2.1 T2V 1.3B")
    window.click("mine.safetensors .* downloads: .*UMT5.*")
    window.until(lambda: load_preferences()[0].draft.get("model.source") == str(file))
