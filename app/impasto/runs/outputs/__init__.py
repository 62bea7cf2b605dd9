"""A run's outputs: exported files and samples."""
