"""The one generation loop: requests, pages, the prefix index and the scheduler."""
