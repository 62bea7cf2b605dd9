"""Launches, queues, commands and supervises engine processes."""
