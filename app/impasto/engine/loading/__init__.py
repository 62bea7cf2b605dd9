"""Loads weights into modules, in the dtype and the place that the plan gives."""
