"""GGUF files: choosing one, its header, and the config and tokenizer that the header stands for.

Every start imports this module, so it imports the `gguf` package only when there is a file to read.
"""

from kvdecode.gguf_files.choice import find_model, find_text
from kvdecode.gguf_files.source import GgufSource, Needs

__all__ = ["GgufSource", "Needs", "find_model", "find_text"]
