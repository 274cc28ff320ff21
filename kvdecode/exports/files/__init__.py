"""Choosing among a model's ONNX files, and reading one without its weights."""
