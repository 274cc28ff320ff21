"""From a foreign ONNX export to a runner: its files are read, then probed, then rewritten."""
