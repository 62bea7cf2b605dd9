"""Downloads from Hugging Face."""
