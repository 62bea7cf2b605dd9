"""Reads captions, and works out the texts that are trained."""
