"""Builds and repairs the environments that Impasto runs in.

`launcher` runs before anything is installed, so it and what it imports (`interpreters`, `mirrors`,
`uv`) use the standard library alone.
"""
