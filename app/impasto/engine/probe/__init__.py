"""The child process of `impasto.machine.probe`, and its built-in checks."""
