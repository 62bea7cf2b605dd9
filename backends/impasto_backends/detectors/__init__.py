"""One module for each place that knows about GPUs. None of them raises on what it is shown."""
