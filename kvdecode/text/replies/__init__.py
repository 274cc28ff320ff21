"""A reply in its parts: how each family marks its reasoning and calls, and their parsers."""
