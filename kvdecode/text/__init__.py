"""Text to tokens and back: tokenizers, chat templates, streaming and stop strings."""

import pkgutil

# Python started inside a clone imports this folder, while the compiled module is in the install.
__path__ = pkgutil.extend_path(__path__, __name__)

from kvdecode.text._stream import TextStream
from kvdecode.text.generation_config import GenerationConfig, read_generation_config
from kvdecode.text.tokenizer import Tokenizer

__all__ = ["GenerationConfig", "TextStream", "Tokenizer", "read_generation_config"]
