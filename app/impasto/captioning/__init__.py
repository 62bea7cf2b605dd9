"""Writes captions and masks in a child process. `job.start_job` is the way in."""
