"""Surviving a restore: noticing it, starting an epoch, and repeating lost take-backs."""
