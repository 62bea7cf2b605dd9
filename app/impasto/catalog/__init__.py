"""Model families and where their files come from."""
