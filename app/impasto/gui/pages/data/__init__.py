"""Data: look through the pictures and write their captions."""
