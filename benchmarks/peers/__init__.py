"""One module for each engine. Each runs in a process, and an environment, of its own."""
