"""Finds the machine's GPUs and says how to run torch on each, without importing it."""
