"""kvdecode inside other frameworks. Each module needs its extra, and none is imported here."""
