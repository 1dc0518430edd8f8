"""s3://, gs:// and az://, with the settings that each cloud's own tools use.

obstore reads most variables itself. What is here is what it does not know.
"""

from __future__ import annotations

import configparser
import functools
import importlib.util
import os
import re
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

from ...errors import AccessError, MissingExtraError, UsageError
from ..base import Place
from .client import Client
from .failures import reporting
from .place import ObjectPlace

#: Settings for obstore's constructor, and the server that they lead to if it is not the cloud's own.
_Settings = tuple[dict[str, Any], str]


def _variable(*names: str) -> str:
    return next(filter(None, map(os.environ.get, names)), "")


def _profile() -> dict[str, str]:
    """The chosen section of the AWS command line's two files."""
    chosen = _variable("AWS_PROFILE", "AWS_DEFAULT_PROFILE")
    name = chosen or "default"
    found: dict[str, str] = {}
    for path, sections in [
        (_variable("AWS_CONFIG_FILE") or "~/.aws/config", ["default"] * (name == "default") + [f"profile {name}"]),
        (_variable("AWS_SHARED_CREDENTIALS_FILE") or "~/.aws/credentials", [name]),
    ]:
        parser = configparser.RawConfigParser(strict=False)
        reporting(path, "connect to", functools.partial(parser.read, os.path.expanduser(path), "utf-8-sig"))
        for section in filter(parser.has_section, sections):
            found.update(parser[section], name=name)
    if chosen and not found:
        raise AccessError(f"The AWS profile {chosen!r} does not exist. Check AWS_PROFILE.")
    return found


def _has_keys(profile: dict[str, str]) -> bool:
    return "aws_access_key_id" in profile and "role_arn" not in profile


def _profile_credentials() -> dict[str, Any]:
    """Asked for again every few minutes, since training outlasts temporary keys."""
    profile = _profile()
    if _has_keys(profile):
        keys = profile["aws_access_key_id"], profile.get("aws_secret_access_key"), profile.get("aws_session_token")
    else:
        session = importlib.import_module("botocore.session").Session(profile=profile["name"])
        keys = session.get_credentials().get_frozen_credentials()[:3]
    expires = datetime.now(UTC) + timedelta(minutes=10)
    return dict(zip(("access_key_id", "secret_access_key", "token"), keys), expires_at=expires)


def _s3() -> _Settings:
    profile = _profile()
    endpoint = _variable("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT") or profile.get("endpoint_url", "")
    region = _variable("AWS_REGION", "AWS_DEFAULT_REGION") or profile.get("region")
    settings: dict[str, Any] = {"endpoint": endpoint, "region": region}
    sources = {"aws_access_key_id", "role_arn", "credential_process", "sso_session", "sso_start_url"}
    if not _variable("AWS_ACCESS_KEY_ID") and sources & profile.keys():
        if not _has_keys(profile) and importlib.util.find_spec("botocore") is None:
            raise MissingExtraError(
                f"The AWS profile {profile['name']!r} uses a role, a process or single sign-on, which needs botocore. "
                "Install it with: pip install botocore"
            )
        settings["credential_provider"] = _profile_credentials
    return settings, endpoint


def _gs() -> _Settings:
    if emulator := _variable("STORAGE_EMULATOR_HOST"):
        emulator = emulator if "://" in emulator else f"http://{emulator}"
        # A token of any kind keeps real credentials from being fetched and sent there.
        return {"base_url": emulator, "bearer_token": "emulator"}, emulator
    return {}, _variable("GOOGLE_BASE_URL")


def _az() -> _Settings:
    text = _variable("AZURE_STORAGE_CONNECTION_STRING")
    given = {key.strip().lower(): value for key, _, value in (part.partition("=") for part in text.split(";"))}
    account = given.get("accountname") or _variable("AZURE_STORAGE_ACCOUNT_NAME", "AZURE_STORAGE_ACCOUNT")
    endpoint = given.get("blobendpoint") or _variable("AZURE_STORAGE_ENDPOINT", "AZURE_ENDPOINT")
    if not endpoint and "endpointsuffix" in given:
        endpoint = f"https://{account}.blob.{given['endpointsuffix']}"
    if not account and (host := re.match(r"https://(\w+)\.blob\.", endpoint)):
        account = host[1]
    if not account:
        raise UsageError("az:// needs an account. Set AZURE_STORAGE_ACCOUNT_NAME or AZURE_STORAGE_CONNECTION_STRING.")
    settings = {
        "account_name": account,
        "account_key": given.get("accountkey") or _variable("AZURE_STORAGE_KEY"),
        "sas_key": given.get("sharedaccesssignature"),
        "endpoint": endpoint,
    }
    return settings, endpoint or account


_PROVIDERS: dict[str, tuple[str, Callable[[], _Settings]]] = {
    "s3": ("S3Store", _s3),
    "gs": ("GCSStore", _gs),
    "az": ("AzureStore", _az),
}


@functools.cache
def _connect(scheme: str, bucket: str, environment: object) -> tuple[Client, str]:
    """Connections are kept for as long as the settings stay the same."""
    kind, find_settings = _PROVIDERS[scheme]
    settings, server = find_settings()
    options: dict[str, Any] = {"allow_http": server.startswith("http://")}
    if scheme == "s3" and not options["allow_http"] and (bundle := _variable("AWS_CA_BUNDLE")):
        options["root_certificate"] = reporting(bundle, "read", Path(bundle).read_bytes)
    given = {name: value for name, value in settings.items() if value}
    return Client(f"{scheme}://{bucket}", kind, bucket, options, **given), re.sub(r"//.*@|\?.*", "", server)


def locate(url: str) -> Place:
    scheme, _, rest = url.partition("://")
    bucket, _, path = rest.partition("/")
    # Keys may hold any character, so only what is plainly a secret is refused. The URL is not repeated.
    if not re.fullmatch(r"[\w$][\w.-]*", bucket) or re.search(r"(?i)\?.*(sig|signature|credential|token)=", path):
        raise UsageError(
            f"A URL must look like {scheme}://bucket/path. Credentials and endpoints belong in the environment, "
            "and a signed URL starts with https://."
        )
    prefixes = ("AWS_", "AZURE_", "GOOGLE_", "STORAGE_EMULATOR_", "TENSORKEEP_")
    environment = frozenset((name, os.environ[name]) for name in os.environ if name.startswith(prefixes))
    client, server = _connect(scheme, bucket, environment)
    return ObjectPlace(client, path, server)
