"""Trades time for memory."""
