"""The Feedsite project: settings, URLs, server and command line."""
