"""The window. It draws and asks; the work and the rules are in the packages below it."""
