"""Draws samples."""
