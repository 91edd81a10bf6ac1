"""Telling readers to resync: epochs, and the check that notices a restore."""
