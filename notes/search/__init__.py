"""Finds notes by their words."""
