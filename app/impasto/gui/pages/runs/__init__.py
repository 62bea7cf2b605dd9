"""The Runs page: the queue, the history, and the details of one run."""
