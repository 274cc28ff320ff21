"""The errors that kvdecode raises. Each message says what is wrong, where, and what to do."""


class KVDecodeError(Exception):
    """The base of every error that kvdecode raises on purpose."""


class ModelError(KVDecodeError):
    """A model's files, graph or architecture cannot be used."""


class RequestError(KVDecodeError, ValueError):
    """A prompt or an argument is invalid."""


class ContextOverflowError(RequestError):
    """A sequence is longer than the model, as loaded, can hold."""


class PromptTooLongError(ContextOverflowError):
    """A prompt has `tokens`, or more if it is too huge to count, and at most `limit` would fit."""

    def __init__(self, message: str, tokens: int, limit: int) -> None:
        super().__init__(message)
        self.tokens, self.limit = tokens, limit

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (str(self), self.tokens, self.limit)


class DeviceError(KVDecodeError):
    """A device, or ONNX Runtime itself, cannot be used."""


class NumericsError(KVDecodeError):
    """A model produced logits that no token can be drawn from."""
