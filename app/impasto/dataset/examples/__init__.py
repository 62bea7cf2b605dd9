"""Turns scanned folders into examples, buckets and batches."""
