"""The Train page: choose the dataset, the model and the settings, and start a run."""
