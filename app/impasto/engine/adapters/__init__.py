"""Adapter layers and weights. They are our own, since a step must fit in a CUDA graph."""
