"""A client for any node. It needs no Django settings and no database."""
