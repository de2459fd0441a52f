"""Copying somebody's dataset from the Hugging Face Hub, an http(s) URL, or any file system of fsspec's.

Only manifests and shards are fetched: the other files follow from the manifest.
The Hub's own HTTP client, httpx2, does the requests. It follows proxies and redirects, and keeps a token from any
other host. `hf_hub_download` is not used, as it neither resumes a file nor caps what it reads.
"""

import logging
import os
import re
import ssl
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from email.utils import formatdate, parsedate_to_datetime
from functools import partial
from pathlib import Path
from posixpath import join
from typing import TypeVar
from urllib.parse import unquote

import fsspec
import httpx2
import truststore
from huggingface_hub import hf_hub_url, is_offline_mode
from huggingface_hub.utils import build_hf_headers, parse_ratelimit_headers  # type: ignore[attr-defined]

from seqbench.core.errors import BadInput, CheckFailed
from seqbench.core.limits import size_text
from seqbench.core.progress import Bar, progress
from seqbench.data import output
from seqbench.data.folder import is_intact, sha256
from seqbench.data.manifest import MANIFEST, Manifest, Shard, parse_manifest, rungs_by_folder
from seqbench.data.verify import row_faults
from seqbench.tasks.ladders import Ladder

MAX_MANIFEST_BYTES = 2**24
PAUSES = (0.5, 1.0, 2.0, 4.0)
"""Seconds before each further attempt."""
MAX_WAIT = 900
"""The most seconds to wait for a busy server. The Hub's rate limits last up to 300."""

_HUB = re.compile(r"(?:hf://(?:datasets/)?)?(?P<id>\w[\w.-]*/\w[\w.-]*)(?:@(?P<revision>[^/]+))?(?:/(?P<folder>.+))?")
_HUB_PAGE = re.compile(r"^https://(?:huggingface\.co|hf\.co)/datasets/([^/]+/[^/]+)(?:/(?:tree|blob|resolve)/([^/]+))?")

T = TypeVar("T")
Source = Callable[[str, int], Iterator[bytes]]
"""Gives a named file's bytes from an offset on. They may stop short, with or without `Dropped`."""


class Dropped(Exception):
    """A failure that may pass. A busy server gives `wait`, in seconds, which is 0 if it does not say how long."""

    def __init__(self, message: object, wait: float | None = None) -> None:
        super().__init__(message)
        self.wait = wait


def download(ladder: Ladder, out: Path, source: str, overwrite: bool = False) -> dict[Path, Manifest]:
    """Copy the datasets from `source`, whatever their seeds and row counts."""
    read, manifests = open_source(source), {}
    for folder, rung in rungs_by_folder(ladder).items():
        where = join(source.partition("?")[0], folder).rstrip("/")
        text = with_retries(partial(_read_manifest, read, folder), f"{MANIFEST} from {where}")
        manifest = manifests[folder] = parse_manifest(text, f"the {MANIFEST} at {where}")
        if manifest.generator.fingerprint != rung.task.fingerprint:
            raise BadInput(
                f"{where} holds another task than you asked for: {manifest.title} (v{manifest.task.version})"
            )
        if manifest.pin_fault:
            raise CheckFailed(f"{where}: {manifest.pin_fault}")
    output.prepare(out, ladder, {folder: manifest.bytes for folder, manifest in manifests.items()}, overwrite)
    return {
        out / folder: output.write_folder(out / folder, manifest, partial(_fetch_shards, read, folder), overwrite)
        for folder, manifest in manifests.items()
    }


def _read_manifest(read: Source, folder: str) -> bytes:
    text = bytearray()
    for chunk in read(join(folder, MANIFEST), 0):
        text += chunk
        if len(text) > MAX_MANIFEST_BYTES:
            raise BadInput(f"the source's {MANIFEST} is over {size_text(MAX_MANIFEST_BYTES)}, which no real one is")
    return bytes(text)


def _fetch_shards(read: Source, folder: str, out: Path, manifest: Manifest) -> None:
    with progress(manifest.bytes, manifest.generator.label, "B", unit_scale=True) as bar:
        for _, _, shard in manifest.parts():
            if is_intact(out, shard):
                bar.update(shard.bytes)
            else:
                _fetch(read, join(folder, shard.path), shard, out, bar)
    # The hashes came from the same place as the shards, so only the generator can vouch for the rows.
    if faults := row_faults(out, manifest):
        raise CheckFailed("\n  ".join([f"the source is not what it claims, so {out} is left unfinished:", *faults]))


def _fetch(read: Source, name: str, shard: Shard, out: Path, bar: Bar) -> None:
    fetching, before = out / output.FETCHING.format(shard.sha256), bar.n

    def attempt() -> None:
        with fetching.open("ab") as file:
            if file.tell() < shard.bytes:
                for chunk in read(name, file.tell()):
                    file.write(chunk[: shard.bytes - file.tell()])
                    bar.update(before + file.tell() - bar.n)
                    if file.tell() == shard.bytes:  # Never more than the manifest promised.
                        break
            if file.tell() < shard.bytes:
                raise Dropped(f"it ends after {file.tell():,} of {shard.bytes:,} bytes")
            file.flush()
            os.fsync(file.fileno())
        if sha256(fetching) != shard.sha256:
            fetching.write_bytes(b"")
            raise Dropped("its bytes do not have the SHA-256 that the manifest gives")

    fetching.touch()
    with_retries(attempt, name, lambda: fetching.stat().st_size)
    (out / shard.path).parent.mkdir(exist_ok=True)
    os.replace(fetching, out / shard.path)


def with_retries(attempt: Callable[[], T], what: str, received: Callable[[], int] = lambda: 0) -> T:
    """Repeat `attempt` while it is Dropped. One that receives more bytes than any before it starts the counts again."""
    pauses, furthest = list(PAUSES), received()
    waits: list[float] = []
    while True:
        try:
            return attempt()
        except Dropped as fault:
            if received() > furthest:
                pauses, furthest, waits = list(PAUSES), received(), []
                continue
            if fault.wait is not None:
                wait = max(fault.wait, min(2 ** len(waits), 60))
                if sum(waits) + wait > MAX_WAIT:
                    raise CheckFailed(
                        f"gave up on {what} after waiting {sum(waits):.0f} s: {fault}\nThe next wait is {wait:,.0f} s, "
                        f"and the limit is {MAX_WAIT} s in all. Repeat the command after that to resume."
                    ) from None
                waits.append(wait)
            elif pauses:
                wait = pauses.pop(0)
            else:
                raise CheckFailed(f"gave up on {what}: {fault}\nRepeat the command to resume.") from None
            level = logging.INFO if fault.wait is None else logging.WARNING
            with Bar.external_write_mode():
                logging.getLogger("seqbench").log(level, "waiting %g s to try %s again: %s", wait, what, fault)
            time.sleep(wait)


def open_source(text: str) -> Source:
    """A folder that exists here comes before a Hub dataset of the same name."""
    text = _HUB_PAGE.sub(lambda page: f"hf://{page[1]}@{page[2] or 'main'}", text.strip())
    if not text:
        raise BadInput("--from is empty: give a Hub dataset id, a URL or a path, or leave it out")
    if text.lower().startswith(("http://", "https://")):
        return _url_source(text)
    local = Path(text).exists()
    text = text.removesuffix(f"/{MANIFEST}").rstrip("/")
    if not local and (found := _HUB.fullmatch(text)):
        return _hub_source(found["id"], unquote(found["revision"] or "main"), found["folder"])
    if text.startswith("hf://"):
        raise BadInput(f"--from {text} must be hf://datasets/OWNER/NAME, with an optional @REVISION and /FOLDER")
    return _fsspec_source(text)


def _url_source(text: str) -> Source:
    address, mark, query = text.partition("#")[0].partition("?")
    folder = address.removesuffix(f"/{MANIFEST}").rstrip("/")
    with suppress(httpx2.InvalidURL, UnicodeError):
        url = httpx2.URL(text)
        if url.host and not url.userinfo and (url.port is None or 0 < url.port < 2**16):
            return lambda name, start: _get(f"{folder}/{name}{mark}{query}", start, {"User-Agent": "seqbench"})
    raise BadInput("--from must be a URL such as https://HOST[:PORT]/FOLDER, with no user name or password")


def _hub_source(repo: str, revision: str, folder: str | None) -> Source:
    if is_offline_mode():
        raise BadInput(f"there is no folder {repo} here, and HF_HUB_OFFLINE forbids asking the Hub for it")
    locate = partial(hf_hub_url, repo, subfolder=folder, repo_type="dataset", revision=revision)
    try:
        locate(MANIFEST)
    except ValueError as error:
        raise BadInput(f"there is no folder {repo} here, and it is not a Hub id: {error}") from None
    hint = f"\nThere is no folder {repo} here, so it was taken for a Hub id. A private dataset needs `hf auth login`."
    return lambda name, start: _get(locate(name), start, build_hf_headers(library_name="seqbench"), hint)


def _get(url: str, start: int, headers: Mapping[str, str], hint: str = "") -> Iterator[bytes]:
    refusal = f"cannot fetch {url.partition('?')[0]}"  # A query may hold a secret.
    headers = {**headers, "Accept-Encoding": "identity", **({"Range": f"bytes={start}-"} if start else {})}
    trusted = truststore.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    try:
        with httpx2.stream("GET", url, headers=headers, verify=trusted, follow_redirects=True, timeout=30) as response:
            code, wait = response.status_code, _wait_asked(response.headers)
            status = f"HTTP Error {code}: {httpx2.codes.get_reason_phrase(code)}"
            if code in (408, 416, 429) or response.is_server_error:
                raise Dropped(status, wait if wait or code == 429 else None)
            if not response.is_success:
                raise BadInput(f"{refusal}: {status}{hint}")
            skip = 0 if code == 206 else start  # A server that ignores Range starts over.
            for chunk in response.iter_raw():
                yield chunk[skip:]
                skip = max(0, skip - len(chunk))
    except (httpx2.TimeoutException, httpx2.NetworkError, httpx2.RemoteProtocolError) as error:
        if _is_untrusted(error):
            raise BadInput(
                f"{refusal}: the server's certificate failed verification: {error}\n"
                "If you trust its issuer, add that to this system's certificates, or on Linux name it in SSL_CERT_FILE."
            ) from None
        raise Dropped(error) from None
    except BadInput:
        raise
    except (httpx2.HTTPError, httpx2.InvalidURL, ValueError, ImportError) as error:  # Of a redirect or a proxy.
        raise BadInput(f"{refusal}: {error}") from None


def _is_untrusted(error: BaseException | None) -> bool:
    while error and not isinstance(error, ssl.SSLCertVerificationError):
        error = error.__context__
    return error is not None


def _wait_asked(headers: Mapping[str, str]) -> float:
    """The longest wait in seconds that `Retry-After` or the Hub's `RateLimit` names, or 0."""
    waits = [0.0]
    with suppress(ValueError, OverflowError):
        limit = parse_ratelimit_headers(headers)
        if limit and not limit.remaining:
            waits.append(limit.reset_in_seconds + 1.0)  # It may be rounded down.
    with suppress(ValueError, OverflowError):
        after = headers.get("Retry-After", "")
        if after.isdecimal():
            waits.append(float(after))
        else:
            now = parsedate_to_datetime(headers.get("Date") or formatdate(usegmt=True))  # Its clock may not be ours.
            waits.append(parsedate_to_datetime(after).timestamp() - now.timestamp())
    return max(waits)


def _fsspec_source(text: str) -> Source:
    try:
        files, root = fsspec.url_to_fs(text)
    except Exception as error:  # Each file system raises its own kinds, and ImportError names the package it needs.
        raise BadInput(f"cannot open {text}: {error}") from None

    def read(name: str, start: int) -> Iterator[bytes]:
        try:
            with files.open(f"{root}/{name}" if root else name, "rb") as file:
                file.seek(start)
                while chunk := file.read(2**20):
                    yield chunk
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError, KeyError):
            raise BadInput(f"{text} has no file {name}: --from must name a whole dataset folder") from None
        except PermissionError as error:
            raise BadInput(f"cannot read {text}/{name}: {error}") from None
        except Exception as error:
            raise Dropped(error) from None

    return read
