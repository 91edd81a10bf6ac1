"""What the SPIFFE standards allow in a name and in a bundle."""
