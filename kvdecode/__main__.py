"""`python -m kvdecode`."""

from kvdecode.cli import main

main()
