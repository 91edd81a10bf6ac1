"""What relying parties can parse, and what they are given, by the directory and its client."""
