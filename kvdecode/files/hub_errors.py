"""What a failed call to the hub means, whether to try it again, and what to tell the user."""

import errno
import os
import time
from collections.abc import Callable
from typing import TypeVar

from huggingface_hub import constants, errors, get_token

from kvdecode.errors import ModelError

T = TypeVar("T")

FIRST_PAUSE = 0.25
_LOG_IN = "set HF_TOKEN to a token that may read it (or run `hf auth login`)"


def retried(call: Callable[[], T], patience: float) -> T:
    """Try again after an outage, with longer and longer pauses, for about so many seconds."""
    start, pause = time.monotonic(), FIRST_PAUSE
    while True:
        try:
            return call()
        except Exception as error:  # The HTTP library, and so its errors, vary with the version.
            status = _status(error)
            is_final = status is not None and status < 500 and status not in (408, 429)
            is_local = constants.HF_HUB_OFFLINE or _storage_fault(error)
            if is_final or is_local or time.monotonic() + pause > start + patience:
                raise
        time.sleep(pause)
        pause *= 2


def refusal(error: BaseException, model: str, revision: str, endpoint: str) -> ModelError | None:
    """The error for an answer that trying again would not change."""
    answer, status = _answer(error), _status(error)
    if isinstance(answer, errors.RevisionNotFoundError):
        return ModelError(
            f"{model} has no revision {revision!r}. Give one of its branches, tags or commits."
        )
    if status not in (401, 403, 404) or isinstance(answer, errors.EntryNotFoundError):
        return None
    stale = ""
    if status == 401 and get_token():
        stale = " The token that was sent may be wrong or have expired: replace it, or remove it."
    gated = isinstance(answer, errors.GatedRepoError)
    if not gated and (status == 404 or isinstance(answer, errors.RepositoryNotFoundError)):
        return ModelError(
            f"{model} is not a folder, and was not found at {endpoint} (HTTP {status}). "
            f"Check the spelling. If the model is private, {_LOG_IN}.{stale}"
        )
    return ModelError(
        f"Access to {model} was refused (HTTP {status}). If the model is gated, "
        f"accept its licence at {endpoint}/{model}. Then {_LOG_IN}.{stale}"
    )


def outage(error: BaseException, endpoint: str) -> str:
    """The cause and the cure, to end a sentence with."""
    if constants.HF_HUB_OFFLINE:
        return "HF_HUB_OFFLINE is set. Unset it to download, or give a local folder."
    return (
        f"{endpoint} cannot be reached ({_summary(_answer(error) or error)}). "
        "Check the connection and try again, or give a local folder."
    )


def failed_download(error: BaseException, what: str, endpoint: str) -> ModelError:
    if fault := _storage_fault(error):
        return ModelError(
            f"{what} could not be downloaded into {constants.HF_HUB_CACHE} ({_summary(fault)}). "
            "Free some space, or set HF_HUB_CACHE to a writable folder with room."
        )
    return ModelError(f"{what} could not be downloaded: {outage(error, endpoint)}")


def _causes(error: BaseException) -> list[BaseException]:
    return [error, *_causes(error.__cause__)] if error.__cause__ else [error]


def _answer(error: BaseException) -> errors.HfHubHTTPError | None:
    return next((e for e in _causes(error) if isinstance(e, errors.HfHubHTTPError)), None)


def _status(error: BaseException) -> int | None:
    return None if (answer := _answer(error)) is None else answer.response.status_code


def _storage_fault(error: BaseException) -> BaseException | None:
    for cause in _causes(error):
        if os.strerror(errno.ENOSPC) in str(cause):  # The Xet downloader says so in words only.
            return cause
        if isinstance(cause, OSError) and (
            cause.filename is not None or cause.errno in (errno.EDQUOT, errno.EFBIG)
        ):
            return cause
    return None


def _summary(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
