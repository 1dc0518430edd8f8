"""Saving to and loading from S3 with 30 ms added to each request, beside torch.save and torch.load through s3fs."""

import http.client
import importlib.util
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import torch
from harness import SCALE, US, heading, measure, report

import tensorkeep as tk

KEYS = {"key": "dummy-id", "secret": "dummy-secret-key"}
PEER = "torch through s3fs"


def control(endpoint, rate):
    connection = http.client.HTTPConnection(endpoint.removeprefix("http://"))
    connection.request("POST", f"/?rate={rate}")
    return json.load(connection.getresponse())


def compare(work, contenders, endpoint, rate, before=lambda name: None):
    """A row that also counts requests, and the server's processor time, which it takes from the client's cores."""
    costs = {}

    def counted(name):
        def run():
            start, began = control(endpoint, rate), time.perf_counter()
            result = contenders[name]()
            end, took = control(endpoint, rate), time.perf_counter() - began
            costs[name] = end["requests"] - start["requests"], (end["cpu"] - start["cpu"]) / took
            return result

        return run

    seconds = measure({name: counted(name) for name in contenders}, before)
    requests = " against ".join(str(costs[name][0]) for name in contenders)
    report(f"{work} ({requests} requests; the server took {costs[US][1]:.1f} cores)", seconds)


def run(endpoint, label, state, rate):
    url = "s3://bucket/ours"
    saves, loads = {US: lambda: tk.save(url, state)}, {US: lambda: tk.load(url)}
    if importlib.util.find_spec("s3fs"):
        import s3fs

        files = s3fs.S3FileSystem(endpoint_url=endpoint, client_kwargs={"region_name": "us-east-1"}, **KEYS)
        files.exists("bucket/theirs.pt")  # neither side pays for setting up its client

        def save():
            with files.open("bucket/theirs.pt", "wb") as file:
                torch.save(state, file)

        def load():
            with files.open("bucket/theirs.pt", "rb") as file:
                return torch.load(file)

        saves[PEER], loads[PEER] = save, load
    tk.save(url, {"warm": torch.ones(1)})
    compare(f"save {label}", saves, endpoint, rate)
    compare(f"load {label}", loads, endpoint, rate)


def main():
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        del os.environ[name]
    command = [sys.executable, str(Path(__file__).with_name("s3_server.py"))]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as server:
        endpoint = server.stdout.readline().strip()
        os.environ.update(
            AWS_ENDPOINT_URL=endpoint, AWS_ACCESS_KEY_ID=KEYS["key"], AWS_SECRET_ACCESS_KEY=KEYS["secret"]
        )
        os.environ.update(AWS_CONFIG_FILE=os.devnull, AWS_SHARED_CREDENTIALS_FILE=os.devnull)
        count, many = max(1, int(100 * SCALE)), max(1, int(10_000 * SCALE))
        large = {f"layer{n}": torch.rand(1000, 1000) for n in range(count)}
        heading("S3, 30 ms a request")
        run(endpoint, f"{4 * count} MB", large, 0)
        run(endpoint, f"{many:,} small tensors", {f"layer{n}": torch.rand(256) for n in range(many)}, 0)
        run(endpoint, "1 KB", {"w": torch.rand(256)}, 0)
        heading("S3, 30 ms a request and 100 MB/s a connection")
        run(endpoint, f"{4 * count} MB", large, 100e6)


if __name__ == "__main__":
    main()
