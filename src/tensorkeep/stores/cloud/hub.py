"""hf://owner/model[@revision]/path, for reading from the Hugging Face Hub."""

from __future__ import annotations

import errno
import os
import re
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

import msgspec

from ...errors import AccessError, NotFoundError, StorageError, UsageError
from ..base import Info, Place
from .place import ReadOnlyPlace
from .web import Site

_LARGEST_LISTING = 256 << 20


class _Sibling(msgspec.Struct):
    rfilename: str
    size: int | None = None


class _Listing(msgspec.Struct):
    sha: str
    siblings: list[_Sibling]


def _token() -> str:
    """Where the Hub's own client looks."""
    cache = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    path = os.environ.get("HF_TOKEN_PATH") or f"{os.environ.get('HF_HOME') or cache + '/huggingface'}/token"
    token = os.environ.get("HF_TOKEN") or os.environ.get("HUGGING_FACE_HUB_TOKEN") or ""
    if os.environ.get("HF_HUB_DISABLE_IMPLICIT_TOKEN", "").upper() in ("1", "ON", "YES", "TRUE"):
        return ""
    with suppress(OSError, ValueError):
        token = token or Path(os.path.expanduser(path)).read_text("utf-8-sig")
    return token.strip()


class _Repository(Site):
    """The revision is resolved to a commit once, so that a push cannot mix the shards of two."""

    def __init__(self, name: str, revision: str, endpoint: str) -> None:
        root, token = f"hf://{name}{revision and '@' + revision}", _token()
        authorization = token and f"Bearer {token}"
        super().__init__(root, endpoint, "", authorization)
        self._name = name
        address = f"{endpoint}/api/models/{name}/revision/{quote(unquote(revision) or 'main', safe='')}"
        self._api = Site(root, address, "blobs=true", authorization)

    @cached_property
    def listing(self) -> _Listing:
        try:
            data = bytearray()
            for part in self._api.get("").body:
                data += part
                if len(data) > _LARGEST_LISTING:
                    break
            return msgspec.json.decode(data, type=_Listing)
        except AccessError:
            raise AccessError(
                f"{self.root} does not exist, or is private or gated. Check the name, and set HF_TOKEN.", errno.EACCES
            ) from None
        except msgspec.DecodeError:
            raise StorageError(f"{self.root}: the reply is not a list of files. Check HF_ENDPOINT.") from None

    @cached_property
    def sizes(self) -> dict[str, int | None]:
        return {file.rfilename: file.size for file in self.listing.siblings}

    def _route(self, key: str) -> tuple[Any, str]:
        if key not in self.sizes:
            raise NotFoundError(f"{self.url(key)} does not exist. Check the path.", errno.ENOENT)
        return self._store(self._address), f"{self._name}/resolve/{self.listing.sha}/{key}"


class HubPlace(ReadOnlyPlace):
    client: _Repository

    def info(self) -> Info | None:
        try:
            if self.path not in self.client.sizes:
                return self._as_folder() if self.names() else None
        except NotFoundError:
            return None
        if (size := self.client.sizes[self.path]) is not None:
            return Info(False, size, 0.0, (self.client.listing.sha, self.path))
        reply = self.client.head(self.path)
        return reply.info if reply else None

    def names(self) -> list[str]:
        prefix = self.path and self.path + "/"
        with suppress(NotFoundError):
            below = (path.removeprefix(prefix) for path in self.client.sizes if path.startswith(prefix))
            return sorted({path.partition("/")[0] for path in below})
        return []


def locate(url: str) -> Place:
    found = re.fullmatch(r"hf://(\w[\w.-]*/\w[\w.-]*)(?:@(refs/pr/\d+|[^/?]+))?(/[^?]*)?", url)
    if found is None:
        raise UsageError(
            "A Hub URL must look like hf://owner/model, hf://owner/model/file or hf://owner/model@v1/file."
        )
    name, revision, path = found.groups("")
    endpoint = (os.environ.get("HF_ENDPOINT") or "https://huggingface.co").rstrip("/")
    return HubPlace(_Repository(name, revision, endpoint), path)
