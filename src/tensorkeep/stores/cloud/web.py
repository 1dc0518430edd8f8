"""http:// and https://, for reading."""

from __future__ import annotations

import base64
import functools
import itertools
import os
import re
from contextlib import suppress
from typing import Any, Self
from urllib.parse import quote, unquote, unquote_to_bytes

from ...errors import AccessError, NotFoundError, UsageError
from .. import recall
from ..base import Info, Place
from .client import Client, Reply
from .failures import NoRangesError, RangeError
from .place import ReadOnlyPlace
from .runtime import each

#: A web server does not list folders, so one is known by holding a file of these names.
_LANDMARKS = ("checkpoint.json", "model.safetensors", "model.safetensors.index.json")


class Site(Client):
    """Keys are spelt as in a URL. The query, which may be a signature, goes with every request and is never shown."""

    def __init__(self, root: str, origin: str, query: str = "", authorization: str = "") -> None:
        options: dict[str, Any] = {"allow_http": origin.startswith("http://")}
        if authorization:  # it is not sent on to another host that this one redirects to
            options["default_headers"] = {"Authorization": authorization}
        self._origin, self._query = origin, query and "?" + query
        super().__init__(root, "HTTPStore", origin + self._query, options)

    def _route(self, key: str) -> tuple[Any, str]:
        if "%" in key:  # obstore would spell it its own way, which a signature would not match
            return self._store(f"{self._origin}/{key}{self._query}"), ""
        return super()._route(key)

    def head(self, key: str) -> Reply | None:
        with suppress(NotFoundError):
            try:
                return self.get(key, range=(0, 1))  # a URL that is signed for GET refuses HEAD
            except (RangeError, NoRangesError):
                return self.get(key)
        return None


class WebPlace(ReadOnlyPlace):
    #: Whether the user gave this URL. For a name that we only guessed, many servers say 403 and mean 404.
    given = True

    def _at(self, path: str) -> Self:
        place = super()._at(path)
        place.given = False
        return place

    @property
    def name(self) -> str:
        return unquote(super().name)

    def __truediv__(self, name: str) -> Self:
        return super().__truediv__(quote(os.fsencode(name)))

    def info(self) -> Info | None:
        return recall.once(("info", self.key), self._info)

    def _info(self) -> Info | None:
        try:
            reply = self.client.head(self.path)
        except AccessError:
            if not self.given:
                return None
            if self.names():
                return self._as_folder()
            raise
        if reply is None:
            return self._as_folder() if (self.given or "." not in self.name) and self.names() else None
        is_page = reply.attributes.get("Content-Type", "").startswith("text/html")
        return self._as_folder() if is_page and self.names() else reply.info

    def names(self) -> list[str]:
        def is_there(name: str) -> bool:
            with suppress(AccessError):
                return self.client.head((self / name).path) is not None
            return False

        found = recall.once(("names", self.key), lambda: each(is_there, _LANDMARKS))
        return list(itertools.compress(_LANDMARKS, found))


@functools.lru_cache(64)
def _site(origin: str, query: str, user: str, settings: object) -> Site:
    login = user if ":" in user else user + ":"
    return Site(origin, origin, query, user and "Basic " + base64.b64encode(unquote_to_bytes(login)).decode())


def locate(url: str) -> Place:
    found = re.fullmatch(
        r"(https?://)(?:([^/?#]*)@)?([\w.-]+|\[[\w:.]+\])(:\d{1,5})?(/[^?#]*)?(?:\?([^#]*))?(#.*)?", url
    )
    if found is None:  # the URL is not repeated, as there is no telling which part is secret
        raise UsageError("The URL is not valid. It must look like https://host/path.")
    scheme, user, host, port, path, query, _ = found.groups("")
    settings = os.environ.get("TENSORKEEP_RETRIES"), os.environ.get("TENSORKEEP_TIMEOUT")
    site = _site(scheme + host + port, query, user, settings)
    return WebPlace(site, quote(os.fsencode(path), safe="/%!$&'()*+,;=:@"))
