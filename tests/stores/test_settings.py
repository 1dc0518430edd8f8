"""Each cloud's usual settings are used, and no secret is ever shown."""

import base64
import datetime
import ipaddress
import json
import logging
import math
import os
import ssl
import sys
from pathlib import Path

import pytest
from stores.servers import Proxy

import tensorkeep as tk
from tensorkeep.stores import locate


def failure(call, *arguments, kind=tk.CheckpointError):
    """Everything that a traceback or an error tracker could print of the call's error."""
    with pytest.raises(kind) as caught:
        call(*arguments)
    text, error = "", caught.value
    while error:
        text, error = text + repr(error) + repr(vars(error)), error.__cause__ or error.__context__
    return text


@pytest.mark.parametrize("fault", [400, 403, 503, "drop"])
def test_s3_errors_show_no_credentials(s3, proxy, monkeypatch, caplog, capfd, fault):
    caplog.set_level(logging.DEBUG)
    monkeypatch.setenv("AWS_SESSION_TOKEN", "dummy-token")
    monkeypatch.setenv("TENSORKEEP_RETRIES", "0")
    proxy.fail("PUT|GET", fault, math.inf)
    shown = failure(tk.save, s3, {"step": 1}) + failure(locate(s3).read) + failure(locate(s3).write, b"")
    assert s3 in shown and "dummy" not in shown + caplog.text + "".join(capfd.readouterr())


def test_a_url_is_shown_without_its_password_and_query(site, monkeypatch):
    monkeypatch.setenv("TENSORKEEP_RETRIES", "0")
    tk.save(site.folder / "w.safetensors", {"step": 1})
    url = site.url.replace("//", "//me:hush%21@") + "/w.safetensors?sig=hush"
    with tk.open(url) as checkpoint:
        shown = repr([checkpoint, checkpoint.path, locate(url), locate(url).key, tk.verify(url)])
    assert site.log[0].headers["Authorization"] == "Basic " + base64.b64encode(b"me:hush!").decode()
    for status in (403, 404, 500, 302):
        site.gate = lambda request: not request.reply(status, request.path.encode(), {"Location": request.path})  # noqa: B023
        shown += failure(tk.load, url)
    assert f"{site.url}/w.safetensors" in shown and "hush" not in shown


@pytest.mark.parametrize(
    "url",
    ["s3://id:hush@bucket/k", "az://box/k?sv=1&sig=hush", "http://a b/?hush", "hf://a/b?hush", Path("s3://b/k?hush")],
)
def test_a_malformed_url_is_refused_without_being_repeated(s3, proxy, url):
    assert "hush" not in failure(tk.save, url, {"step": 1}, kind=tk.UsageError)
    assert proxy.requests == []


def test_a_missing_bucket_is_named(s3):
    assert not tk.exists("s3://no-such-bucket/ckpt")
    assert "bucket's name" in failure(tk.save, "s3://no-such-bucket/ckpt", {"step": 1}, kind=tk.NotFoundError)


def test_a_folder_made_in_a_console_is_a_folder(s3, boto):
    boto.put_object(Bucket="bucket", Key=s3.removeprefix("s3://bucket/") + "/ckpt/")
    tk.save(f"{s3}/ckpt/", {"step": 1})
    assert tk.load(f"{s3}/ckpt") == {"step": 1} and locate(f"{s3}/ckpt").names() == ["checkpoint.json"]


@pytest.mark.parametrize("source", ["keys", "process"])
def test_an_aws_profile_gives_the_keys_and_region(s3, proxy, monkeypatch, tmp_path, source):
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_METADATA_ENDPOINT", proxy.url)  # were the profile to be overlooked
    monkeypatch.setenv("AWS_PROFILE", "lab")
    config = "[profile lab]\nregion = eu-west-3\n"
    if source == "keys":
        keys = "[lab]\r\naws_access_key_id = dummy-id\r\naws_secret_access_key = dummy-secret-key\r\n"
        (tmp_path / "AWS_SHARED_CREDENTIALS_FILE").write_text(keys, "utf-8-sig")
    else:
        keys = json.dumps({"Version": 1, "AccessKeyId": "dummy-id", "SecretAccessKey": "dummy-secret-key"})
        (tmp_path / "keys.py").write_text(f"print({keys!r})")
        config += f"credential_process = {sys.executable} {tmp_path / 'keys.py'}\n"
    (tmp_path / "AWS_CONFIG_FILE").write_text(config)
    assert locate(s3).info() is None
    assert all(
        "dummy-id/" in r.headers["Authorization"] and "/eu-west-3/" in r.headers["Authorization"] for r in proxy.log
    )
    monkeypatch.setenv("AWS_PROFILE", "typo")
    assert "'typo' does not exist" in failure(tk.load, s3)


def test_google_commits_over_the_generation_that_it_saw(site, monkeypatch):
    monkeypatch.setenv("STORAGE_EMULATOR_HOST", site.url)
    monkeypatch.setenv("HOME", str(site.folder))
    site.gate = lambda request: not request.reply(200, headers={"ETag": '"e"', "x-goog-generation": "7"})
    place = locate("gs://bucket/checkpoint.json")
    first = place.swap(b"1", None)
    assert site.log[-1].headers["x-goog-if-generation-match"] == "0"
    place.swap(b"2", first)
    assert site.log[-1].headers["x-goog-if-generation-match"] == "7"


@pytest.mark.parametrize("secret", ["AccountKey=aHVzaA==", "SharedAccessSignature=sv=1&sig=hush"])
def test_azure_takes_a_connection_string(site, monkeypatch, secret):
    monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", f"AccountName=me;{secret};BlobEndpoint={site.url}/me;")
    site.gate = lambda request: not request.reply(403, request.path.encode())
    shown = failure(locate("az://box/w.bin").read, kind=tk.AccessError)
    assert site.requests[0].startswith("GET /me/box/w.bin")
    assert "sig=hush" in site.requests[0] or site.log[0].headers["Authorization"].startswith("SharedKey me:")
    assert "az://box/w.bin" in shown and "hush" not in shown


def test_a_private_certificate_authority_is_trusted_only_when_named(s3, tmp_path, monkeypatch):
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.UTC)
    name, day, pem = x509.Name.from_rfc4514_string("CN=test"), datetime.timedelta(1), serialization.Encoding.PEM
    address = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    certificate = builder.add_extension(address, False).sign(key, hashes.SHA256())
    (tmp_path / "ca").write_bytes(certificate.public_bytes(pem))
    (tmp_path / "key").write_bytes(
        key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    )
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(tmp_path / "ca", tmp_path / "key")
    with Proxy(os.environ["AWS_ENDPOINT_URL"]) as server:
        accept = server.get_request
        server.get_request = lambda: (context.wrap_socket(accept()[0], server_side=True), ("127.0.0.1", 0))
        monkeypatch.setenv("AWS_ENDPOINT_URL", server.url.replace("http", "https"))
        monkeypatch.setenv("TENSORKEEP_RETRIES", "0")
        assert "certificate is not trusted" in failure(tk.save, s3, {"step": 1})
        monkeypatch.setenv("AWS_CA_BUNDLE", str(tmp_path / "ca"))
        tk.save(s3, {"step": 1})
        assert tk.load(s3) == {"step": 1}
