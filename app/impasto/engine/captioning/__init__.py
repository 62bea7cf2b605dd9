"""Writes captions with a vision-language model, through transformers."""
