"""A backup is a SQLite database, so the ordinary migrations bring an old one forward."""
