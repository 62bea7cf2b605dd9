"""The System page: load, health, Impasto's folders, the Hugging Face token, and appearance."""
