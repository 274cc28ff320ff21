"""A model on the hub, kept in the cache that other hub clients share."""

import errno
import os
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from types import ModuleType

from kvdecode.atomic import atomic_file
from kvdecode.errors import ModelError
from kvdecode.hub.folder import list_files
from kvdecode.hub.source import Source
from kvdecode.hub.text_files import FIXED_NAMES, text_files_among

_DEFAULT_ENDPOINT = "https://huggingface.co"
_COMMIT = re.compile(r"[0-9a-f]{40}")
_LISTING_TIMEOUT = 15
_OFFLINE = "HF_HUB_OFFLINE is set. Unset it to download, or give a local folder."
_LOG_IN = "set HF_TOKEN to a token that may read it (or run `hf auth login`)"


class Repository(Source):
    """The first listing or cache hit pins a commit, so that files of two versions never mix."""

    def __init__(self, repo_id: str, revision: str) -> None:
        self.name = repo_id
        self._revision = revision
        self._endpoint = (os.environ.get("HF_ENDPOINT") or _DEFAULT_ENDPOINT).rstrip("/")
        self._commit = revision if _COMMIT.fullmatch(revision) else None
        self._listing: list[str] | None = None

    def key(self) -> str:
        key = f"{self.name}@{self._revision}"
        return key if self._endpoint == _DEFAULT_ENDPOINT else f"{self._endpoint}/{key}"

    def files(self) -> list[str]:
        if self._listing is None:
            self._listing = self._list()
        return list(self._listing)

    def fetch(self, names: Iterable[str]) -> Path:
        names = list(names)
        files = self.files()
        for name in names:
            if name not in files:
                raise self._not_cached(name) or ModelError(
                    f"{self.name} has no {name} at revision {self._revision}. "
                    "Try another revision or model."
                )
        if self.cache_only is None:
            for name in names:
                self._download(name)
            self._remember(files)
        return self._at_commit("snapshots")

    def text_folder(self) -> Path:
        if commit := self._cached_commit():
            snapshot = self._at_commit("snapshots")
            absent = self._at_commit(".no_exist")
            if all((snapshot / name).exists() or (absent / name).exists() for name in FIXED_NAMES):
                self._commit = commit
                return snapshot
        return self.fetch(self._text_files())

    def _text_files(self) -> list[str]:
        # A build is kept, so it must not take a half-filled cache for a model with no tokenizer.
        names = super()._text_files()
        for name in ("config.json", "tokenizer.json"):
            known = name in names or (self._at_commit(".no_exist") / name).exists()
            if not known and (error := self._not_cached(name)):
                raise error
        return names

    def _no_weights(self, files: list[str]) -> ModelError:
        return self._not_cached("safetensors weights") or super()._no_weights(files)

    def _list(self) -> list[str]:
        _constants()
        from huggingface_hub import HfApi

        try:
            info = HfApi(self._endpoint).model_info(
                self.name, revision=self._commit or self._revision, timeout=_LISTING_TIMEOUT
            )
            if not _COMMIT.fullmatch(info.sha or ""):
                raise ValueError("its answer names no commit")
        except Exception as error:  # the HTTP library, and so its errors, vary with the version
            if refusal := self._refusal(error):
                raise refusal from error
            self.cache_only = self._outage(error)
            self._commit = self._cached_commit()
            files = list_files(self._at_commit("snapshots")) if self._commit else []
            if not files:
                raise ModelError(
                    f"{self.name} (revision {self._revision}) is neither a folder nor in the hub "
                    f"cache, and {self.cache_only}"
                ) from error
            return files
        self._commit, self.cache_only = info.sha, None
        return sorted(sibling.rfilename for sibling in info.siblings or [])

    def _download(self, name: str) -> None:
        from huggingface_hub import hf_hub_download

        try:
            hf_hub_download(self.name, name, revision=self._commit, endpoint=self._endpoint)
        except Exception as error:
            raise self._refusal(error) or self._failed_download(name, error) from error

    def _remember(self, files: list[str]) -> None:
        """Record what a download by commit does not: the revision's commit, and absent files.

        With both, `text_folder` can tell without the network that it has all there is. Templates
        may have any name, so nothing is marked as absent until they are all here.
        """
        with suppress(OSError):  # a read-only cache still serves what it holds
            snapshot, absent = self._at_commit("snapshots"), self._at_commit(".no_exist")
            snapshot.mkdir(parents=True, exist_ok=True)
            if all((snapshot / name).exists() for name in text_files_among(files)):
                absent.mkdir(parents=True, exist_ok=True)
                for name in set(FIXED_NAMES).difference(files):
                    (absent / name).touch()
            if self._revision != self._commit:
                with atomic_file(self._storage() / "refs" / self._revision) as ref:
                    ref.write_text(str(self._commit))

    def _storage(self) -> Path:
        return Path(_constants().HF_HUB_CACHE, "models--" + self.name.replace("/", "--"))

    def _at_commit(self, kind: str) -> Path:
        return self._storage() / kind / str(self._cached_commit())

    def _cached_commit(self) -> str | None:
        if self._commit:
            return self._commit
        try:
            commit = (self._storage() / "refs" / self._revision).read_text().strip()
        except (OSError, ValueError):
            return None
        return commit if _COMMIT.fullmatch(commit) else None

    def _not_cached(self, what: str) -> ModelError | None:
        if self.cache_only is None:
            return None
        return ModelError(f"The hub cache has no {what} for {self.name}, and {self.cache_only}")

    def _refusal(self, error: BaseException) -> ModelError | None:
        """The error for an answer that trying again would not change."""
        from huggingface_hub import errors

        answer = next((e for e in _causes(error) if isinstance(e, errors.HfHubHTTPError)), None)
        if answer is None:
            return None
        status = answer.response.status_code
        if isinstance(answer, errors.RevisionNotFoundError):
            return ModelError(
                f"{self.name} has no revision {self._commit or self._revision!r}. "
                "Give one of its branches, tags or commits."
            )
        gated = isinstance(answer, errors.GatedRepoError)
        if not gated and (status == 404 or isinstance(answer, errors.RepositoryNotFoundError)):
            return ModelError(
                f"{self.name} is not a folder, and was not found at {self._endpoint}. "
                f"Check the spelling. If the model is private, {_LOG_IN}."
            )
        if status in (401, 403):
            return ModelError(
                f"Access to {self.name} was refused (HTTP {status}). If the model is gated, "
                f"accept its licence at {self._endpoint}/{self.name}. Then {_LOG_IN}."
            )
        return None

    def _outage(self, error: BaseException) -> str:
        if _constants().HF_HUB_OFFLINE:
            return _OFFLINE
        return (
            f"{self._endpoint} cannot be reached ({_summary(error)}). "
            "Check the connection and try again, or give a local folder."
        )

    def _failed_download(self, name: str, error: BaseException) -> ModelError:
        problem = f"{name} of {self.name} could not be downloaded"
        for cause in _causes(error):
            # The Xet downloader reports a full disk in words only.
            full = os.strerror(errno.ENOSPC) in str(cause)
            if full or (isinstance(cause, OSError) and _is_storage_error(cause)):
                return ModelError(
                    f"{problem} into {_constants().HF_HUB_CACHE} ({_summary(cause)}). "
                    "Free some space, or set HF_HUB_CACHE to a writable folder with room."
                )
        return ModelError(f"{problem}: {self._outage(error)}")


def _constants() -> ModuleType:
    """The hub client's settings, with its telemetry off unless the user has chosen."""
    from huggingface_hub import constants

    if "HF_HUB_DISABLE_TELEMETRY" not in os.environ:
        os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
        constants.HF_HUB_DISABLE_TELEMETRY = True
    return constants


def _causes(error: BaseException) -> list[BaseException]:
    return [error, *_causes(error.__cause__)] if error.__cause__ else [error]


def _summary(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


def _is_storage_error(error: OSError) -> bool:
    return error.filename is not None or error.errno in (errno.EDQUOT, errno.EFBIG)
