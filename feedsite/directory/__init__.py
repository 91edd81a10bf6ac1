"""Binds SPIFFE trust domains to organizations, and declares the feed behind /v1/changes."""
