"""The Data page: browse the dataset, and edit its captions and masks."""
