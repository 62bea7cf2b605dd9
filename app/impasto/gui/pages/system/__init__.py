"""System: the machine's load and health, Impasto's folders, the token, and the look."""
