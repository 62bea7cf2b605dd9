"""Data that ships with Impasto."""

from pathlib import Path

RESOURCES = Path(__file__).parent
FAMILIES = RESOURCES / "families"
VOCABULARIES = RESOURCES / "vocabularies"
