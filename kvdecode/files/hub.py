"""A model on the hub, kept in the cache that other hub clients share."""

import json
import os
import re
import warnings
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from huggingface_hub import (
    HfApi,
    constants,
    hf_hub_download,
    snapshot_download,
    try_to_load_from_cache,
)

from kvdecode.errors import ModelError
from kvdecode.files import hub_errors
from kvdecode.files.cache import Origin
from kvdecode.files.folder import Folder
from kvdecode.files.notes import recall, remember
from kvdecode.files.source import Source
from kvdecode.files.text_files import text_files_among

_COMMIT = re.compile(r"[0-9a-f]{40}")
# Seconds to wait for an answer, and to go on trying. Less, where a cached version can run instead.
_PATIENT, _HASTY = (15, 16.0), (5, 1.0)


@dataclass(frozen=True)
class _Listing:
    commit: str
    files: list[str]
    is_whole: bool = True
    """False if it is only what lies in the hub cache."""


class Repository(Source):
    """The hub is asked once which commit the revision is, so files of two versions never mix."""

    def __init__(self, repo_id: str, revision: str) -> None:
        if "HF_HUB_DISABLE_TELEMETRY" not in os.environ:
            os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
            constants.HF_HUB_DISABLE_TELEMETRY = True
        self.name = repo_id
        self._revision = revision
        self._endpoint = (os.environ.get("HF_ENDPOINT") or "https://huggingface.co").rstrip("/")
        self._branch = f"{self._endpoint}@{revision}"
        self._note = {"listing of": [repo_id, self._branch]}
        self._resolved: _Listing | None = None
        self._fetched: dict[str, Path] = {}

    def origin(self) -> Origin:
        # A build from a half-filled hub cache must not be taken for one with all of the files.
        version = json.dumps([self._listing().commit, text_files_among(self.files())])
        return Origin(self.name, version, self._branch)

    def files(self) -> list[str]:
        return list(self._listing().files)

    def fetch(self, names: Iterable[str]) -> Path:
        names, listing = list(names), self._listing()
        for name in names:
            if name not in listing.files:
                raise self._not_cached(name) or ModelError(
                    f"{self.name} has no {name} at revision {self._revision}. "
                    "Try another revision or model."
                )
        is_first = not self._fetched
        for name in names:
            self._fetched[name] = self._download(name, listing.commit)
        if not self._fetched:
            raise self._no_weights(listing.files)
        if is_first and self._snapshot() is None:
            self._tell_hub_cache()
        name, path = next(iter(self._fetched.items()))
        return path.parents[len(PurePosixPath(name).parts) - 1]

    def text_folder(self) -> Path:
        if not (names := self._text_files()):
            raise ModelError(f"{self.name} has no config and no tokenizer. Name another source.")
        return self.fetch(names)

    def keep(self) -> None:
        if self.cache_only is not None:
            return
        if (listing := self._listing()) != self._noted():
            remember(self._note, {"commit": listing.commit, "files": listing.files}, self.name)
        if self._fetched and ((cached := self._snapshot()) and cached.name) != listing.commit:
            self._tell_hub_cache()

    def _listing(self) -> _Listing:
        self._resolved = self._resolved or self._resolve()
        return self._resolved

    def _resolve(self) -> _Listing:
        noted = self._noted()
        if noted and noted.commit == self._revision:
            return noted
        timeout, patience = _HASTY if noted or self._snapshot() else _PATIENT

        def ask() -> _Listing:
            api = HfApi(self._endpoint)
            info = api.model_info(self.name, revision=self._revision, timeout=timeout)
            if not (info.sha and _COMMIT.fullmatch(info.sha)):
                raise ValueError("its answer names no commit")
            return _Listing(info.sha, sorted(each.rfilename for each in info.siblings or []))

        try:
            return hub_errors.retried(ask, patience)
        except Exception as error:
            refusal = hub_errors.refusal(error, self.name, self._revision, self._endpoint)
            reason = str(refusal or hub_errors.outage(error, self._endpoint))
            if (listing := self._last_known(noted)) is None:
                raise refusal or ModelError(
                    f"{self.name} (revision {self._revision}) is neither a folder nor in the hub "
                    f"cache, and {reason}"
                ) from error
        self.cache_only = reason
        if not constants.HF_HUB_OFFLINE:
            part = "" if listing.is_whole else ", with only those of its files that are cached"
            message = f"Using {self.name} as cached at commit {listing.commit[:8]}{part}. {reason}"
            warnings.warn(message, stacklevel=2)
        return listing

    def _last_known(self, noted: _Listing | None) -> _Listing | None:
        """The commit that last loaded, unless another client has since downloaded a whole one."""
        if (snapshot := self._snapshot()) is None:
            return noted
        cached = Folder(snapshot)
        if noted and (noted.commit == snapshot.name or not cached.has_weights()):
            return noted
        return _Listing(snapshot.name, cached.files(), is_whole=False)

    def _noted(self) -> _Listing | None:
        match recall(self._note):
            case {"commit": str(commit), "files": [*files]} if _COMMIT.fullmatch(commit):
                return _Listing(commit, list(map(str, files)))
        return None

    def _snapshot(self) -> Path | None:
        """The hub cache's folder for the revision, however few files it has."""
        try:
            folder = snapshot_download(
                self.name, revision=self._revision, local_files_only=True, allow_patterns=[]
            )
        except (OSError, ValueError):
            return None
        return Path(folder)

    def _tell_hub_cache(self) -> None:
        """Only a download by the revision's name records its commit, which offline loads need."""
        if self.cache_only is None:
            with suppress(ModelError):
                self._download(next(iter(self._fetched)), self._revision)

    def _download(self, name: str, revision: str) -> Path:
        offline = self.cache_only is not None

        def download() -> str:
            return hf_hub_download(
                self.name,
                name,
                revision=revision,
                endpoint=self._endpoint,
                local_files_only=offline,
            )

        try:
            return Path(hub_errors.retried(download, 0 if offline else _PATIENT[1]))
        except Exception as error:
            failure = (
                self._not_cached(name)
                or hub_errors.refusal(error, self.name, revision, self._endpoint)
                or hub_errors.failed_download(error, f"{name} of {self.name}", self._endpoint)
            )
            if (noted := self._noted()) and noted.commit != self._listing().commit:
                failure = ModelError(
                    f"{failure} {self._revision} has moved since it last loaded. To run that "
                    f"version from the cache, give revision {noted.commit} or set HF_HUB_OFFLINE=1."
                )
            raise failure from error

    def _text_files(self) -> list[str]:
        # A half-filled cache must not pass for a model that has no tokenizer.
        names, listing = super()._text_files(), self._listing()
        for name in () if listing.is_whole else ("config.json", "tokenizer.json"):
            known = try_to_load_from_cache(self.name, name, revision=listing.commit)
            if known is None and "vocab.json" not in names and (error := self._not_cached(name)):
                raise error
        return names

    def _no_weights(self, files: list[str]) -> ModelError:
        return self._not_cached("safetensors weights") or super()._no_weights(files)

    def _not_cached(self, what: str) -> ModelError | None:
        if self.cache_only is None:
            return None
        return ModelError(f"The hub cache has no {what} for {self.name}, and {self.cache_only}")
