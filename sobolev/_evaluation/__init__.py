"""Scoring a surrogate against a reference or held-out labels."""
