"""Change feeds for Django models: every event, in order, or an order to resync."""
