"""An old name, until its last caller has moved."""

from impasto.models.hub.client import ask_hub as ask_hub
