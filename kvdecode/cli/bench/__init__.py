"""`kvdecode bench`: `measure` times a model, and `report` shows the figures."""

from kvdecode.cli.bench.command import bench

__all__ = ["bench"]
