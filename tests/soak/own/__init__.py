"""The soak of a developer's own project, under deploys, failing functions and table changes."""
