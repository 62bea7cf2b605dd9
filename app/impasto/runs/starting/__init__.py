"""Starts a run, or resumes one."""
