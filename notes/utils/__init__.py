"""Helpers that know nothing of notes."""
