"""Plumbing: argument checks, files and devices."""
