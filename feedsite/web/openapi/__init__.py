"""The OpenAPI document. It is imported, and built, when it is first asked for."""
