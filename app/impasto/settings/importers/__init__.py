"""Other trainers' configs as our settings. `runs/importing.py` fits them to the model."""
