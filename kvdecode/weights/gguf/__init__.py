"""The tensors of a GGUF file, by canonical name."""
