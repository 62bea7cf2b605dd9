"""Decodes pictures and clips."""
