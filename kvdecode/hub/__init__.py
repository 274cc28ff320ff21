"""From a model's name or folder to checked local files, and the cache of built models."""

from kvdecode.hub.cache import cached, recall, remember
from kvdecode.hub.files import read_json, read_text, refuse_lfs_pointer
from kvdecode.hub.names import locate
from kvdecode.hub.source import Source
from kvdecode.hub.text_files import TEMPLATE_FOLDER, text_files_among, text_files_in

__all__ = [
    "TEMPLATE_FOLDER",
    "Source",
    "cached",
    "locate",
    "read_json",
    "read_text",
    "recall",
    "refuse_lfs_pointer",
    "remember",
    "text_files_among",
    "text_files_in",
]
