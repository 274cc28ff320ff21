"""PEFT's LoRA adapters: their settings, their tensors by canonical name, and merging."""
