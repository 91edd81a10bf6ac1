from feedsite.directory.admin import bindings, claims, organizations  # noqa: F401
