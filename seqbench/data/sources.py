"""Where a download comes from: the Hugging Face Hub, an http(s) URL, or any file system of fsspec's.

HTTP uses the standard library, because fsspec's needs aiohttp, which nothing else here does.
"""

import math
import re
import ssl
import time
from collections.abc import Callable, Generator
from email.message import Message
from email.utils import mktime_tz, parsedate_tz
from functools import partial
from http.client import HTTPException, InvalidURL
from pathlib import Path
from typing import Any
from urllib.error import HTTPError
from urllib.parse import quote, unquote, urlsplit
from urllib.request import HTTPRedirectHandler, HTTPSHandler, Request, build_opener

import truststore

from seqbench.core.errors import BadInput
from seqbench.data.manifest import MANIFEST

CHUNK = 2**20
TIMEOUT = 30
_HUB = re.compile(r"(?:hf://(?:datasets/)?)?(?P<id>\w[\w.-]*/\w[\w.-]*)(?:@(?P<revision>[^/]+))?(?:/(?P<folder>.+))?")
_HUB_PAGE = re.compile(r"^https://(?:huggingface\.co|hf\.co)/datasets/([^/]+/[^/]+)(?:/(?:tree|blob|resolve)/([^/]+))?")
_USED_UP = re.compile(r";\s*r\s*=\s*0\s*;\s*t\s*=\s*(\d+)")  # RateLimit: "api";r=0;t=55 has no requests left for 55 s.

Source = Callable[[str, int], Generator[bytes, None, None]]
"""Gives a named file's bytes from an offset on. They may stop short, with or without `Dropped`."""


class Dropped(Exception):
    """A failure that may pass, and so is worth another attempt."""


class Busy(Dropped):
    """The server wants no request for `seconds`, which is 0 if it does not say how long."""

    def __init__(self, message: str, seconds: float) -> None:
        super().__init__(message)
        self.seconds = seconds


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
    try:
        url = urlsplit(text)
        usable = url.hostname and url.port != 0 and url.username is None
    except ValueError:
        usable = False
    if not usable:
        raise BadInput("--from must be a URL such as https://HOST[:PORT]/FOLDER, with no user name or password")
    folder = quote(url.path, safe="/%:@+~").removesuffix(f"/{MANIFEST}").rstrip("/")
    return lambda name, start: _get(url._replace(path=f"{folder}/{name}").geturl(), start)


def _hub_source(repo: str, revision: str, folder: str | None) -> Source:
    """Plain requests: `hf_hub_download` would keep a second copy, and has no cap on what it reads."""
    from huggingface_hub import constants, get_token, hf_hub_url

    if constants.HF_HUB_OFFLINE:
        raise BadInput(f"there is no folder {repo} here, and HF_HUB_OFFLINE forbids asking the Hub for it")
    locate = partial(hf_hub_url, repo, subfolder=folder, repo_type="dataset", revision=revision)
    try:
        locate(MANIFEST)
    except ValueError as error:
        raise BadInput(f"there is no folder {repo} here, and it is not a Hub id: {error}") from None
    hint = f"\nThere is no folder {repo} here, so it was taken for a Hub id. A private dataset needs `hf auth login`."
    return lambda name, start: _get(locate(name), start, get_token(), hint)


class _Redirects(HTTPRedirectHandler):
    """The Hub redirects both to itself and to storage servers. Only the Hub may see the token."""

    def redirect_request(self, req: Request, *args: Any) -> Request | None:
        new = super().redirect_request(req, *args)
        if new and (new.type, new.host) != (req.type, req.host):
            new.remove_header("Authorization")
        return new


def _get(url: str, start: int, token: str | None = None, hint: str = "") -> Generator[bytes, None, None]:
    headers = {"User-Agent": "seqbench"}
    if start:
        headers["Range"] = f"bytes={start}-"
    if token:
        headers["Authorization"] = f"Bearer {token}"
    opener = build_opener(_Redirects, HTTPSHandler(context=truststore.SSLContext(ssl.PROTOCOL_TLS_CLIENT)))
    try:
        with opener.open(Request(url, headers=headers), timeout=TIMEOUT) as response:
            skip = 0 if response.status == 206 else start  # A server that ignores Range starts over.
            while chunk := response.read1(CHUNK):
                yield chunk[skip:]
                skip = max(0, skip - len(chunk))
            if response.length:
                raise Dropped("the connection closed early")
    except HTTPError as error:
        error.close()
        seconds = _wait_asked(error.headers)
        if error.code == 429 or (error.code >= 500 and seconds):
            raise Busy(str(error), seconds) from None
        if error.code in (408, 416) or error.code >= 500:
            raise Dropped(str(error)) from None
        raise BadInput(f"cannot fetch {url.partition('?')[0]}: {error}{hint}") from None
    except (InvalidURL, UnicodeError) as error:
        raise BadInput(f"--from is not a valid URL: {error}") from None
    except (OSError, HTTPException) as error:
        reason = getattr(error, "reason", error)
        if isinstance(reason, ssl.SSLCertVerificationError):
            raise BadInput(
                f"cannot fetch {url.partition('?')[0]}: the server's certificate failed verification: {reason}\n"
                "If you trust its issuer, add that to this system's certificates, or on Linux name it in SSL_CERT_FILE."
            ) from None
        raise Dropped(str(reason)) from None


def _wait_asked(headers: Message) -> float:
    """The longest wait in seconds that `Retry-After` or the Hub's `RateLimit` names, or 0."""
    waits = [float(reset) + 1 for reset in _USED_UP.findall(headers.get("RateLimit", ""))]  # It may be rounded down.
    after = headers.get("Retry-After", "").strip()
    if after.isdecimal():
        waits.append(float(after))
    elif then := _timestamp(after):
        now = _timestamp(headers.get("Date", "")) or time.time()  # The server's clock may differ from ours.
        waits.append(math.ceil(then - now))
    return max([0, *waits])


def _timestamp(date: str) -> int | None:
    try:
        parts = parsedate_tz(date)
        return mktime_tz(parts) if parts else None
    except (ValueError, OverflowError):
        return None


def _fsspec_source(text: str) -> Source:
    from fsspec.core import url_to_fs

    try:
        files, root = url_to_fs(text)
    except Exception as error:  # Each file system raises its own kinds, and ImportError names the package it needs.
        raise BadInput(f"cannot open {text}: {error}") from None

    def read(name: str, start: int) -> Generator[bytes, None, None]:
        try:
            with files.open(f"{root}/{name}" if root else name, "rb") as file:
                file.seek(start)
                while chunk := file.read(CHUNK):
                    yield chunk
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError, KeyError):
            raise BadInput(f"{text} has no file {name}: --from must name a whole dataset folder") from None
        except PermissionError as error:
            raise BadInput(f"cannot read {text}/{name}: {error}") from None
        except Exception as error:
            raise Dropped(str(error)) from None

    return read
