"""An optional app. A webhook is a cursor that the server keeps, and a URL for its events."""
