"""Encodes captions and pictures into the cache, before training."""
