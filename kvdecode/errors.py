"""The errors that kvdecode raises. Each message says what is wrong, where, and what to do."""


class KVDecodeError(Exception):
    """The base of every error that kvdecode raises on purpose."""


class ModelError(KVDecodeError):
    """A model's files, graph or architecture cannot be used."""


class RequestError(KVDecodeError, ValueError):
    """A prompt or an argument is invalid."""


class ContextOverflowError(RequestError):
    """A sequence is longer than the model, as loaded, can hold."""


class DeviceError(KVDecodeError):
    """A device, or ONNX Runtime itself, cannot be used."""


class NumericsError(KVDecodeError):
    """A model produced logits that no token can be drawn from."""
