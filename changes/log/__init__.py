"""The numbered events: writing, reading, pruning and checking them."""
