"""The one settings model, and its TOML form."""
