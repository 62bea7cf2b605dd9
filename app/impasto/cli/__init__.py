"""The command line, which parses, calls and prints. `main.py` lists the commands by topic.

Every start imports all commands, so each one imports what it needs inside its own function.
"""
