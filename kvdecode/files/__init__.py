"""From a model's name or folder to checked local files, and the cache of built models."""

from kvdecode.files.adapters import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    BASE_CURE,
    MERGE_CURE,
    fetch_adapter,
    refuse_adapter,
    refuse_adapter_tensors,
)
from kvdecode.files.cache import Origin, cached
from kvdecode.files.names import locate
from kvdecode.files.notes import recall, remember
from kvdecode.files.reading import checked, open_text, read_json, read_text, refuse_lfs_pointer
from kvdecode.files.source import Source
from kvdecode.files.text_files import (
    QUANTISER_FILES,
    TEMPLATE_FOLDER,
    text_files_among,
    text_files_in,
)
from kvdecode.files.versions import Stamp, Watch, digest, read_digest

__all__ = [
    "ADAPTER_CONFIG",
    "ADAPTER_WEIGHTS",
    "BASE_CURE",
    "MERGE_CURE",
    "QUANTISER_FILES",
    "TEMPLATE_FOLDER",
    "Origin",
    "Source",
    "Stamp",
    "Watch",
    "cached",
    "checked",
    "digest",
    "fetch_adapter",
    "locate",
    "open_text",
    "read_digest",
    "read_json",
    "read_text",
    "recall",
    "refuse_adapter",
    "refuse_adapter_tensors",
    "refuse_lfs_pointer",
    "remember",
    "text_files_among",
    "text_files_in",
]
