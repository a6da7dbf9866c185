"""Plumbing: argument checks, keys, files and devices."""
