"""A project is a folder with the settings, the runs and often the pictures of a piece of work."""
