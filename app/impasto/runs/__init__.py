"""The run folder and all that goes through it: events, commands, locks and the queue."""
