"""From a model's name or folder to checked local files, and the cache of built models."""

from kvdecode.hub.cache import cached, recall, remember
from kvdecode.hub.files import TEXT_FILES, read_json, read_text, refuse_lfs_pointer
from kvdecode.hub.names import locate
from kvdecode.hub.source import Source

__all__ = [
    "TEXT_FILES",
    "Source",
    "cached",
    "locate",
    "read_json",
    "read_text",
    "recall",
    "refuse_lfs_pointer",
    "remember",
]
