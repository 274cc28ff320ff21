"""The protocol: from the body of each route to tasks for the engine, and to its answer."""
