"""Two `upkeep`s on a platform whose network, hosts and database fail."""
