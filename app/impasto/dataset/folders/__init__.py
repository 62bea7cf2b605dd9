"""Scans a folder of pictures, with its masks and pairs, and checks its health."""
