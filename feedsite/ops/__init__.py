"""Running a node: its server, backups, monitoring and demo records."""
