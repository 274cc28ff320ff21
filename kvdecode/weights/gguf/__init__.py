"""The model in a GGUF file: its config, and its weights by canonical name."""
