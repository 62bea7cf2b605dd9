"""What a run leaves: exported files and samples."""
