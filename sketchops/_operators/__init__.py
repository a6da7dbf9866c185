"""The only code that differentiates a user's function in batches."""
