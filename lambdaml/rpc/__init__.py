"""The parameter server's wire format, and connections to it."""

DEFAULT_PORT = 27000
