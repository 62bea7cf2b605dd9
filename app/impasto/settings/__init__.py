"""A run's settings. `schema.py` declares them all, and says how to add one."""
