"""Coordinates and a network, with their derivatives and their file."""
