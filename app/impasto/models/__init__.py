"""Base models: their specs, their files, and where to find them."""
