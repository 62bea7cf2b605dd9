"""Runs: the queue, the history, and all about one run."""
