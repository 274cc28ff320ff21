"""Finding an export's signature by running it, and repairing what would make it fail."""
