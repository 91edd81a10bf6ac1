"""Django's database backends, with what Feedsite relies on set on every transaction."""
