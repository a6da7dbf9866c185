"""Algorithms, which see an operator only through `matmat` and `contract`."""
