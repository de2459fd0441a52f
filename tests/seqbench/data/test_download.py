import logging
import os
import shutil
import ssl
import subprocess
import sys
import threading
import time
from contextlib import suppress
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import pytest
from huggingface_hub import constants

from seqbench.data import download, manifest, pins
from seqbench.data.folder import Folder
from tests.seqbench.data.conftest import generate

SHARD = "train/data-00001-of-00003.arrow"


class Handler(BaseHTTPRequestHandler):
    """Serves `root`. Each request for SHARD first takes one misdeed from `script`.

    Before that, `refuse` may give a status and headers to answer with.
    """

    def do_GET(self):
        server, start = self.server, int(self.headers.get("Range", "bytes=0-")[6:-1])
        name = self.path.partition("?")[0].removeprefix("/")
        server.seen.append((self.path, start, self.headers.get("Authorization")))
        if refusal := server.refuse(name):
            return self.reply(refusal[0], b"", **refusal[1])
        misdeed = server.script.pop(0) if name == SHARD and server.script else ""
        if target := server.redirect(self.path):
            return self.reply(307, b"", Location=target)
        if "busy" in misdeed or not (server.root / name).is_file():
            return self.reply(503 if misdeed else 404, b"")
        whole = (server.root / name).read_bytes()
        start = 0 if "whole" in misdeed else start
        body = whole[start:][:: -1 if "wrong" in misdeed else 1]
        headers = {"Content-Range": f"bytes {start}-{len(whole) - 1}/{len(whole)}"} if start else {}
        if "endless" in misdeed:
            self.reply(200, body, **{"Content-Length": 2**60})
            with suppress(OSError):
                while True:
                    self.wfile.write(bytes(2**16))
            return None
        sent = body[:1000] if "drop" in misdeed else body
        return self.reply(206 if start else 200, sent, **headers, **{"Content-Length": len(body)})

    def reply(self, status, body, **headers):
        self.send_response_only(status)
        for key, value in headers.items():
            self.send_header(key, value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def serve(made, monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setattr(download, "PAUSES", (0, 0, 0))
    servers = []

    def start(*script, redirect=lambda path: None, refuse=lambda name: None, tls=None):
        server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        vars(server).update(root=made, script=list(script), redirect=redirect, refuse=refuse, seen=[])
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        server.url = f"{'https' if tls else 'http'}://127.0.0.1:{server.server_port}"
        server.offsets = lambda: [start for path, start, _ in server.seen if path == f"/{SHARD}"]
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        servers.append(server)
        return server

    yield start
    for server in servers:
        server.shutdown()
        server.server_close()


@pytest.fixture
def fetch(cli):
    return lambda source, *flags: cli("download", "mqar", "--out", "copy", "--from", source, *flags)


@pytest.mark.parametrize(
    ("script", "offsets"),
    [
        ([], [0]),
        (["drop"] * 6, [0, 1000, 2000, 3000, 4000, 5000, 6000]),
        (["drop", "whole"], [0, 1000]),
        (["busy", "busy"], [0, 0, 0]),
        (["wrong"], [0, 0]),
        (["wrong drop"], [0, 1000, 0]),
        (["endless"], [0]),
    ],
)
def test_an_unreliable_server_still_gives_an_exact_copy(script, offsets, serve, fetch, made, contents):
    server = serve(*script)
    assert fetch(server.url).code == 0
    assert contents("copy") == contents(made)
    assert server.offsets() == offsets


@pytest.mark.parametrize(
    ("misdeed", "message", "offset"),
    [("wrong", "SHA-256", 0), ("whole drop", "closed connection", 1000), ("busy", "503", 0)],
)
def test_gives_up_and_a_second_command_resumes(misdeed, message, offset, serve, fetch, made, contents):
    failed = fetch(serve(*[misdeed] * 99).url)
    assert failed.code == 1
    assert message in failed.err
    assert [path.name for path in Path("copy").glob("*/*")] == ["data-00000-of-00003.arrow"]
    assert not Path("copy/manifest.json").exists()
    server = serve()
    assert fetch(server.url).code == 0
    assert server.seen[1][:2] == (f"/{SHARD}", offset)
    assert contents("copy") == contents(made)


@pytest.fixture
def slept(monkeypatch):
    """The pauses that a download asks for. None of them is taken."""
    pauses = []

    def sleep(seconds):
        pauses.append(seconds)
        assert len(pauses) < 100, "it retries for ever"

    monkeypatch.setattr(download, "time", SimpleNamespace(sleep=sleep))
    return pauses


@pytest.mark.parametrize(
    ("status", "headers", "seconds"),
    [
        (429, {"Retry-After": "120"}, 120),
        (503, {"retry-after": "900"}, 900),
        (503, {"Retry-After": "Wed, 21 Oct 2015 07:30:00 GMT", "Date": "Wed, 21 Oct 2015 07:28:30 GMT"}, 90),
        (429, {"RateLimit": '"resolvers";r=0;t=254', "Retry-After": "5"}, 255),
        (429, {"RateLimit": '"api";r=7;t=254', "Retry-After": "5"}, 5),
        (429, {"Retry-After": "soon"}, 1),
        (429, {"Retry-After": "Wed, 21 Oct 2015 07:30:00 GMT"}, 1),
        (429, {"Retry-After": "Wed, 21 Oct 99999999999999999999 07:30:00 GMT"}, 1),
    ],
)
def test_the_wait_that_a_server_names_is_taken_and_told(status, headers, seconds, serve, fetch, slept, monkeypatch):
    server = serve(refuse=lambda name: None if slept else (status, headers))
    with monkeypatch.context() as patch:
        patch.setattr(logging.root, "handlers", [])  # With pytest's there, the command would not add its own.
        done = fetch(server.url)
    assert (done.code, slept) == (0, [seconds])
    assert f"waiting {seconds} s" in done.err
    assert f"Error {status}" in done.err


def test_a_date_from_a_server_that_gives_no_time_is_read_by_our_clock(serve, fetch, slept):
    server = serve(refuse=lambda name: None if slept else (429, {"Retry-After": formatdate(time.time() + 200)}))
    assert fetch(server.url).code == 0
    assert slept == [pytest.approx(200, abs=10)]


def test_a_five_minute_window_is_outlasted_each_time_the_download_has_got_further(serve, fetch, slept, made, contents):
    def refuse(name):
        windows = len(set(server.offsets()))
        return (429, {}) if name == SHARD and sum(slept) <= 300 * windows else None

    server = serve(*["drop"] * 4, refuse=refuse)
    assert fetch(server.url).code == 0
    assert sum(slept) > 1500
    assert contents("copy") == contents(made)


@pytest.mark.parametrize("headers", [{}, {"Retry-After": "0"}, {"Retry-After": "400"}])
def test_a_server_that_never_relents_is_given_up(headers, serve, fetch, slept):
    failed = fetch(serve(refuse=lambda name: (429, headers)).url)
    assert failed.code == 1
    assert 600 < sum(slept) <= 900
    assert f"after waiting {sum(slept):.0f} s" in failed.err


@pytest.mark.parametrize("seconds", ["901", "9" * 5000], ids=["just", "far"])
def test_a_wait_past_the_limit_is_refused_at_once(seconds, serve, fetch, slept):
    server = serve(refuse=lambda name: (429, {"Retry-After": seconds}))
    failed = fetch(server.url)
    assert (failed.code, slept, len(server.seen)) == (1, [], 1)
    assert "the limit is 900 s" in failed.err


@pytest.fixture
def tls(tmp_path):
    """A server's context, with the self-signed certificate cert.pem for 127.0.0.1."""
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key.pem -out cert.pem"
    names = ["-subj", "/CN=test", "-addext", "subjectAltName=IP:127.0.0.1"]
    subprocess.run([*command.split(), *names], cwd=tmp_path, check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(tmp_path / "cert.pem", tmp_path / "key.pem")
    return context


@pytest.mark.skipif(sys.platform != "linux", reason="other systems do not read SSL_CERT_FILE")
def test_https_needs_no_certificates_of_pythons_own(tls, serve, fetch, made, contents, monkeypatch):
    monkeypatch.setattr(ssl.SSLContext, "load_default_certs", lambda *_: None)  # As in python.org's build for a Mac.
    monkeypatch.setenv("SSL_CERT_FILE", "cert.pem")
    url = serve(tls=tls).url
    assert fetch(url).code == 0
    assert contents("copy") == contents(made)
    assert "Hostname mismatch" in fetch(url.replace("127.0.0.1", "localhost")).err


def test_an_untrusted_certificate_is_refused_at_once(tls, serve, fetch, slept):
    server = serve(tls=tls)
    refused = fetch(server.url)
    assert (refused.code, slept, server.seen) == (2, [], [])
    assert "certificate failed verification" in refused.err


def test_a_finished_download_asks_only_for_the_manifest(serve, fetch):
    fetch(serve().url)
    server = serve()
    assert fetch(f"{server.url}/manifest.json?key=1").code == 0
    assert [path for path, *_ in server.seen] == ["/manifest.json?key=1"]


@pytest.mark.parametrize("form", ["made", "{made}/", "made/manifest.json", "file://{made}", "zip://::{made}.zip"])
def test_any_fsspec_path_is_a_source(form, made, fetch, contents):
    shutil.make_archive(made, "zip", made)
    assert fetch(form.format(made=made)).code == 0
    assert contents("copy") == contents(made)


@pytest.mark.parametrize("path", ["../stolen.arrow", "{tmp}/stolen.arrow", "train/../../stolen.arrow", "..\\stolen"])
def test_a_manifest_that_points_outside_is_refused(path, made, serve, fetch, edit_manifest, tmp_path):
    edit_manifest(made, lambda m: m["splits"]["test"]["shards"][0].update(path=path.format(tmp=tmp_path)))
    server = serve()
    refused = fetch(server.url)
    assert (refused.code, len(server.seen), os.listdir()) == (2, 1, ["made"])
    assert "inside the folder" in refused.err


def test_sizes_are_capped(made, fetch, edit_manifest, monkeypatch):
    edit_manifest(made, lambda m: m["splits"]["test"]["shards"][0].update(bytes=10**7))
    assert "cannot hold 40 rows" in fetch(made).err
    monkeypatch.setattr(download, "MAX_MANIFEST_BYTES", 100)
    assert "is over 100 B" in fetch(made).err


def test_bad_sources_are_explained_before_any_file_is_made(made, serve, fetch):
    for arguments, message in [
        ([made, "--set", "task.kv_pairs=2"], "another task"),
        ([f"{serve().url}/nothing"], "404"),
        ([made / "train"], "has no file manifest.json"),
        (["nosuch://x"], "Protocol not known"),
        (["http://127.0.0.1:port/x"], "must be a URL"),
        (["http://me:secret@127.0.0.1/x"], "no user name or password"),
        (["hf://x"], "OWNER/NAME"),
        ([" "], "empty"),
    ]:
        refused = fetch(*arguments)
        assert (refused.code, os.listdir()) == (2, ["made"])
        assert message in refused.err


def test_a_source_is_never_overwritten_by_its_own_copy(made, cli, contents):
    before = contents(made)
    for source in (made, f"file://{made}", made / "manifest.json"):
        cli("download", "mqar", "--from", source, "--out", made, "--overwrite")
        assert contents(made) == before


def test_forged_rows_are_refused_and_generate_does_not_adopt_them(made, forge, fetch, cli, contents):
    honest = contents(made)
    forge(made)
    failed = fetch(made)
    assert failed.code == 1
    assert "not what the generator makes" in failed.err
    assert cli("generate", "mqar", "--out", "copy").code == 0
    assert contents("copy") == honest


def test_a_source_with_other_shards_replaces_unfinished_work(task, serve, fetch, monkeypatch, contents):
    fetch(serve(*["busy"] * 99).url)
    monkeypatch.setattr(manifest, "SHARD_BYTES", 10**6)
    generate(task, Path("recut"), task.rows)
    assert fetch("recut").code == 0
    assert contents("copy") == contents("recut")


def test_without_a_source_the_official_dataset_is_built_and_held_to_its_pin(made, cli, fetch, contents):
    assert cli("download", "mqar", "--out", "unpinned").code == 2
    pins.add_missing(["mqar/mini"])
    assert "the official dataset" in cli("download", "mqar", "--out", "built").out
    assert contents("built") == contents(made)
    assert cli("download", "mqar", "--out", "other", "--set", "task.kv_pairs=2").code == 2
    pins.PATH.write_text(pins.PATH.read_text().replace(Folder(made).content_hash, "0" * 64))
    for failed in (cli("download", "mqar", "--out", "copy"), cli("generate", "mqar", "--out", "copy"), fetch(made)):
        assert failed.code == 1
        assert "pinned" in failed.err
        assert not Path("copy/manifest.json").exists()


@pytest.fixture
def hub_at(monkeypatch):
    """The library has read HF_ENDPOINT and HF_HUB_OFFLINE by now, so its constants are set."""

    def point(url, offline=False):
        monkeypatch.setenv("HF_TOKEN", "made-up")
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", offline)
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")

    return point


def test_a_web_server_gets_no_token_and_is_reached_though_the_hub_is_offline(serve, fetch, hub_at):
    server = serve()
    hub_at(server.url, offline=True)
    assert "HF_HUB_OFFLINE" in fetch("someone/recall").err
    assert fetch(server.url).code == 0
    assert {token for *_, token in server.seen} == {None}


def test_a_proxy_is_used_unless_the_host_is_exempt(serve, fetch, monkeypatch):
    server, proxy = serve(), serve(refuse=lambda name: (403, {}))
    monkeypatch.setenv("http_proxy", proxy.url)
    monkeypatch.setenv("no_proxy", "localhost")
    assert "403" in fetch(server.url).err
    assert (proxy.seen[0][0], server.seen) == (f"{server.url}/manifest.json", [])
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    assert (fetch(server.url).code, len(proxy.seen)) == (0, 1)


def test_a_secret_in_the_query_is_never_printed(serve, fetch):
    for server in (serve(refuse=lambda name: (403, {})), serve(*["busy"] * 9), serve(redirect=lambda path: path)):
        failed = fetch(f"{server.url}?key=secret")
        assert (failed.code > 0, "secret" in failed.err, "Traceback" in failed.err) == (True, False, False)


@pytest.mark.parametrize(
    ("source", "prefix"),
    [
        ("someone/recall", "/datasets/someone/recall/resolve/main"),
        ("hf://datasets/someone/recall@v2/small", "/datasets/someone/recall/resolve/v2/small"),
    ],
)
def test_the_hub_gets_the_token_and_its_storage_does_not(source, prefix, serve, fetch, made, contents, hub_at):
    storage = serve("drop")

    def redirect(path):
        if path.startswith(prefix):
            return (storage.url if path.endswith(".arrow") else "") + path.removeprefix(prefix)
        return None

    hub = serve(redirect=redirect)
    hub_at(hub.url)
    assert fetch(source).code == 0
    assert contents("copy") == contents(made)
    assert hub.seen[0][0] == f"{prefix}/manifest.json"
    assert {token for *_, token in hub.seen} == {"Bearer made-up"}
    assert {token for *_, token in storage.seen} == {None}
    assert storage.offsets() == [0, 1000]
