"""The child process of `impasto.runs.probe`, and its built-in checks."""
