"""One module for each source of GPU information. None of them raises on malformed input."""
