"""What all answers have in common, and the public pages."""
