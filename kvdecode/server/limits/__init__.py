"""What keeps one client from taking the queue, the memory or the threads of the others."""
