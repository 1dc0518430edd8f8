import logging
import os
import uuid

import pytest
from stores.servers import Proxy, Website

SECRET = "dummy-secret-key"


@pytest.fixture(autouse=True)
def no_real_clouds(monkeypatch, tmp_path):
    """Nothing of the developer's accounts is used, and no client has a default server to turn to."""
    for name in list(os.environ):
        if name.startswith(("AWS_", "AZURE_", "GOOGLE_", "HF_", "HUGGING")) or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "HF_TOKEN_PATH"):
        monkeypatch.setenv(name, str(tmp_path / name))
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("TENSORKEEP_RETRIES", "2")
    monkeypatch.setenv("TENSORKEEP_TIMEOUT", "30")


@pytest.fixture(scope="session")
def s3_server():
    """moto's, or another on loopback that TEST_S3_ENDPOINT names and that takes the dummy keys."""
    if endpoint := os.environ.get("TEST_S3_ENDPOINT"):
        yield endpoint
        return
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = pytest.importorskip("moto.server").ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    yield f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    server.stop()


@pytest.fixture(scope="session")
def boto(s3_server):
    """A second opinion on what the bucket holds."""
    keys = {"aws_access_key_id": "dummy-id", "aws_secret_access_key": SECRET}
    client = pytest.importorskip("boto3").client("s3", endpoint_url=s3_server, region_name="us-east-1", **keys)
    client.create_bucket(Bucket="bucket")
    return client


@pytest.fixture
def proxy(s3_server):
    with Proxy(s3_server) as server:
        yield server


@pytest.fixture
def s3(no_real_clouds, boto, proxy, monkeypatch):
    """The URL of an empty folder, reached through `proxy`."""
    monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.url)
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "dummy-id")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", SECRET)
    prefix = uuid.uuid4().hex
    yield f"s3://bucket/{prefix}"
    for found in boto.list_objects_v2(Bucket="bucket", Prefix=prefix).get("Contents", []):
        boto.delete_object(Bucket="bucket", Key=found["Key"])


@pytest.fixture
def site(tmp_path):
    (tmp_path / "www").mkdir()
    with Website(tmp_path / "www") as server:
        yield server
