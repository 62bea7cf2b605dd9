"""Runs on the GPU: policy, graphs, attention, block swap and OOM."""
