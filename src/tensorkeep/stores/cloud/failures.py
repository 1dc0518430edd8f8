"""obstore's errors as ours. Theirs quote URLs and replies, secrets included, so only known words are passed on."""

from __future__ import annotations

import errno
import re
from collections.abc import Callable
from typing import TypeVar

from ...errors import AccessError, CheckpointError, ConflictError, NotFoundError, StorageError, UsageError

R = TypeVar("R")


class RangeError(StorageError):
    """The range starts past the end of the file, as any range of an empty file does."""


class NoRangesError(StorageError):
    """The server sends only whole files."""


class TransportError(StorageError):
    """No whole reply came, or the server was in trouble. The request may have taken effect."""


_CAUSES = {
    r"redirect without LOCATION": "the bucket is in another region, which AWS_REGION must name",
    r"TokenRequest|token request|latest/api/token|metadata\.google|oauth2": "no credentials could be obtained",
    r"InvalidCertificate": "the server's certificate is not trusted",
    r"dns error": "the host name was not found",
    r"ConnectionRefused": "the connection was refused",
    r"TimedOut|kind: Timeout": "the request timed out",
    r"TooManyRedirects": "the server redirects in a loop",
    r"BadScheme|URL scheme is not allowed": "the server redirects from https to http",
    r"Content-Length Header missing": "the server does not say how long the file is",
    r"ConnectionReset|BrokenPipe|Incomplete|UnexpectedEof": "the connection was dropped",
}


def reporting(where: object, doing: str, call: Callable[[], R]) -> R:
    try:
        return call()
    except CheckpointError:
        raise
    except BaseException as error:
        kind, text = type(error).__name__, str(error)
        if kind != "PanicException" and (kind == "MemoryError" or not isinstance(error, Exception)):
            raise
    # Outside the handler, so that the original is not kept as the context.
    raise _translate(where, doing, kind, text)


def _translate(where: object, doing: str, kind: str, text: str) -> CheckpointError:
    status = int(found[1]) if (found := re.search(r"status(?: code)?: (\d{3})\b", text)) else 0
    code = f" {found[1]}" if (found := re.search(r"<Code>([A-Za-z]{1,50})</Code>", text)) else ""
    known = next((cause for pattern, cause in _CAUSES.items() if re.search(pattern, text)), None)
    cause = f"the server answered {status}{code}" if status else known or f"the request failed with {kind}"
    failed = f"Could not {doing} {where}: {cause}."
    if code in (" NoSuchBucket", " ContainerNotFound"):
        return NotFoundError(f"{failed} Check the bucket's name, or create it.", errno.ENOENT)
    if kind in ("PreconditionError", "AlreadyExistsError"):
        return ConflictError(f"{where} was written by another writer meanwhile. Give each writer its own path.")
    if kind == "FileNotFoundError" or status == 404:
        return NotFoundError(f"{where} does not exist. Check the path.", errno.ENOENT)
    if status in (401, 403) or kind in ("PermissionDeniedError", "UnauthenticatedError"):
        return AccessError(f"{failed} Check the credentials, and what they permit.", errno.EACCES)
    if status == 416:
        return RangeError(failed)
    if "RangeNotSupported" in text or "NotPartial" in text:
        return NoRangesError(f"Could not {doing} {where}: the server does not send ranges. Download the file.")
    if (kind == "ValueError" and "Could not parse path" in text) or kind == "UnicodeEncodeError":
        return UsageError(f"{str(where)!r} is not a valid name for an object. Choose another.")
    if kind == "InvalidPathError":
        return StorageError(f"Could not {doing} {where}: a name in it has '//' or a control character. Rename that.")
    if status == 501 or kind == "NotImplementedError":
        return StorageError(f"{failed} The store must support conditional writes; upgrade it.", errno.ENOSYS)
    if kind == "PanicException" or doing == "connect to" or 300 <= status < 500:
        return StorageError(f"{failed} Check the store's settings and credentials.", errno.EINVAL)
    return TransportError(f"{failed} Check the network and the store's settings, and try again.", errno.EIO)
