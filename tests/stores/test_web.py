"""Reading over HTTP, and from a Hub."""

import functools
import json
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

import pytest
from stores.servers import Website
from support import assert_same, random_array

import tensorkeep as tk

STATE = {"w": random_array(100_000), "b": random_array(3)}


def test_a_server_without_ranges_works(tmp_path):
    tk.save(tmp_path / "my ckpt", STATE)
    with ThreadingHTTPServer(
        ("127.0.0.1", 0), functools.partial(SimpleHTTPRequestHandler, directory=tmp_path)
    ) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            assert_same(tk.load(f"http://127.0.0.1:{server.server_port}/my ckpt/"), STATE)
        finally:
            server.shutdown()


@pytest.mark.parametrize("path", ["/w.safetensors", "/a%2Bb%20%7E/w.safetensors"])
def test_a_signed_url_is_requested_exactly_as_given(site, path):
    tk.save(site.folder / unquote(path[1:]), STATE)
    signed = f"{path}?X-Amz-Signature=a%2Fb+c&X-Amz-Expires=60"
    site.gate = lambda request: request.line != f"GET {signed}" and not request.reply(403)
    assert_same(tk.load(site.url + signed), STATE)


@pytest.mark.parametrize("name", ["ckpt", "w.safetensors"])
def test_saving_over_http_is_refused(site, name):
    with pytest.raises(tk.AccessError, match="only be read"):
        tk.save(f"{site.url}/{name}", STATE)
    assert all(line.startswith("GET") for line in site.requests)


@pytest.fixture
def hub(site, monkeypatch):
    """One private model, whose files lie on another server, as the Hub's do."""
    commits = {"main": "b" * 40, "v1": "a" * 40}
    tk.save(site.folder / commits["main"], STATE, format="safetensors", max_shard_size=100)
    tk.save(site.folder / commits["v1"] / "sub dir" / "old.safetensors", {"step": 1})

    def answer(request):
        parts = request.path.partition("?")[0].split("/")
        if request.headers["Authorization"] != "Bearer hf_dummy":
            request.reply(401)
        elif parts[1:4] == ["owner", "model", "resolve"] and parts[4] in commits.values():
            request.reply(302, headers={"Location": "/".join([site.url, *parts[4:]])})
        elif parts[1:6] == ["api", "models", "owner", "model", "revision"] and parts[6] in commits:
            root = site.folder / commits[parts[6]]
            files = [file for file in root.rglob("*") if file.is_file()]
            siblings = [{"rfilename": file.relative_to(root).as_posix(), "size": file.stat().st_size} for file in files]
            request.reply(200, json.dumps({"sha": root.name, "siblings": siblings}).encode())
        else:
            request.reply(404)
        return True

    with Website(None) as server:
        server.gate = answer
        monkeypatch.setenv("HF_ENDPOINT", server.url)
        yield server


def test_a_hub_model_is_read_at_one_commit_and_the_token_stays_with_the_hub(hub, site, tmp_path):
    (tmp_path / "HF_TOKEN_PATH").write_text("hf_dummy\n")
    assert_same(tk.load("hf://owner/model"), STATE)
    assert sum("/api/" in line for line in hub.requests) == 1
    assert tk.load("hf://owner/model@v1/sub dir") == {"step": 1}
    assert site.log and not any(request.headers["Authorization"] for request in site.log)


def test_a_hub_says_what_is_missing(hub, monkeypatch):
    with pytest.raises(tk.AccessError, match="HF_TOKEN"):
        tk.load("hf://owner/model")
    monkeypatch.setenv("HF_TOKEN", "hf_dummy")
    for url in ("hf://owner/other", "hf://owner/model@v2", "hf://owner/model/none.safetensors"):
        with pytest.raises(tk.NotFoundError, match=url):
            tk.load(url)
    with pytest.raises(tk.UsageError, match="hf://owner/model"):
        tk.load("hf://model")
