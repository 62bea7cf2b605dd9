"""Imports other trainers' configs."""
