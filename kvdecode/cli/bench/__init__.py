"""`kvdecode bench`: `measure` times a model, and `report` shows the figures."""
