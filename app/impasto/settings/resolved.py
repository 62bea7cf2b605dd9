"""Settings types with the automatic values filled in, so that code needs no None checks."""

from impasto.settings import schema
from impasto.settings.adapter import AdapterSettings
from impasto.settings.data import DataSettings


class _Model(schema.ModelSettings):
    source: str


class _Data(DataSettings):
    resolution: int


class _RecipeAdapter(AdapterSettings):
    rank: int


class _RecipeTrain(schema.TrainSettings):
    batch_size: int
    learning_rate: float


class _RecipeSample(schema.SampleSettings):
    count: int
    steps: int


class RecipeSettings(schema.Settings):
    """Settings with the model's defaults filled in. Those that depend on the dataset are not."""

    model: _Model
    data: _Data
    adapter: _RecipeAdapter
    train: _RecipeTrain
    sample: _RecipeSample


class ResolvedAdapter(_RecipeAdapter):
    alpha: float


class ResolvedTrain(_RecipeTrain):
    steps: int
    warmup_steps: int


class ResolvedSample(_RecipeSample):
    every: int
    width: int
    height: int


class _Save(schema.SaveSettings):
    every: int


class _Validation(schema.ValidationSettings):
    every: int


class ResolvedSettings(RecipeSettings):
    """The settings of a run, as `config.toml` stores them and the engine reads them."""

    adapter: ResolvedAdapter
    train: ResolvedTrain
    sample: ResolvedSample
    save: _Save
    validation: _Validation
