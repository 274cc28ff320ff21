"""Each family of models, as data: how to read its config, and where its tensors are stored."""
