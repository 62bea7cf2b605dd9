"""The Tools page: shrinking, combining, extracting, converting and merging adapter files."""
