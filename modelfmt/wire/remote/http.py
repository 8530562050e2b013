"""Byte ranges over HTTP. No answer is trusted to hold the bytes that were asked for.

urllib3 supplies connection pools, TLS, proxies and the retry policy. The loops over attempts and
redirects are written here, because urllib3's loops do not cover reading the body. They also choose
a proxy only once, and they rewrite and log the URL.
"""

from __future__ import annotations

import errno
import io
import math
import os
import re
import ssl
from base64 import b64encode
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager, suppress
from functools import cache
from http import HTTPStatus
from http.client import BadStatusLine, LineTooLong
from http.cookiejar import CookieJar
from typing import Any, TypeVar
from urllib.parse import SplitResult, quote, unquote_to_bytes, urljoin, urlsplit
from urllib.request import Request, getproxies, proxy_bypass

import urllib3
from urllib3 import BaseHTTPResponse, Retry, exceptions
from urllib3.connection import HTTPConnection, HTTPSConnection

from modelfmt.errors import UsageError
from modelfmt.limits import MAX_INT64
from modelfmt.version import VERSION
from modelfmt.wire.remote.transport import Transport, Version, Window
from modelfmt.wire.urls import HTTP_SCHEMES, Url

UNASKED_BYTES = 16 << 20  # the most to take from a server that ignores Range
_CHUNK_BYTES = 256 << 10
_PROGRESS_BYTES = 512  # an answer that breaks off sooner counts as a failed attempt
_UNKNOWN_SIZE = MAX_INT64  # of a file that is sent whole, with no Content-Length
_KEPT_CONNECTIONS = 32  # to each host
_MAX_REDIRECTS = 10
# The waits are 0, 1, 2, 4 and 8 seconds. A read error has fewer retries, since it may be a stall.
_RETRY = Retry(
    total=5,
    read=3,
    other=1,
    status_forcelist={429, *range(500, 600)},
    backoff_factor=0.5,
    backoff_jitter=0.25,
    retry_after_max=30,
)
_HUGGING_FACE = "huggingface.co"
_HEADERS = {"Accept-Encoding": "identity", "User-Agent": f"modelfmt/{VERSION}"}
_WRONG_LENGTH = "the server's answer is not as long as it says"
_URL_CHARACTERS = "%/:?#@!$&'()*+,;=[]"

_CONTENT_RANGE = re.compile(r"(?i)bytes[ =](\d{1,18})-(\d{1,18})/(\d{1,18})")
_UNSATISFIED_RANGE = re.compile(r"(?i)bytes \*/(\d{1,18})")
_COMPRESSION = re.compile(r"(?i)\b(gzip|deflate|br|zstd|compress)\b")
_WEB_PAGE = re.compile(rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype\s|!--|html|head|body|meta|script)")

_Result = TypeVar("_Result")


class _StatusError(Exception):
    def __init__(self, response: BaseHTTPResponse) -> None:
        self.response = response


class HttpTransport(Transport):
    def __init__(self, url: Url) -> None:
        super().__init__(url)
        self._redirect: SplitResult | None = None  # where the last good request ended
        self._cookies = CookieJar()  # some servers set one as they redirect, and then require it

    def fetch(self, offset: int, size: int) -> Window:
        return self._with_retries(lambda redirect: self._fetch_once(redirect, offset, size))

    def stream(self, offset: int, size: int) -> Generator[Window]:
        def start(redirect: SplitResult | None) -> tuple[Window, Generator[Window]]:
            windows = self._stream_once(redirect, offset, size)
            return next(windows), windows

        first, rest = self._with_retries(start)
        # If the answer breaks off, the caller asks for what is missing, and has all its retries.
        with closing(rest), suppress(exceptions.HTTPError):
            yield first
            yield from rest

    def _with_retries(self, attempt: Callable[[SplitResult | None], _Result]) -> _Result:
        """Call `attempt` until it succeeds. It is given the redirect to start from, if any."""
        _timeout_seconds()  # A wrong setting raises here, so that the loop does not catch it.
        # If the very first connection fails, the URL is more likely wrong than the server busy.
        retry = _RETRY if self._version else _RETRY.new(connect=1)
        redirect = self._redirect
        while True:
            try:
                return attempt(redirect)
            except (_StatusError, exceptions.HTTPError, OSError, ValueError) as error:
                code, cause = _explain(error)
                remaining = _wait_to_retry(retry, error)
            if not remaining and not redirect:
                # Raising outside `except` drops the context, which might quote credentials.
                raise OSError(code, cause, str(self.url))
            # Servers report an expired signature in all manner of ways, so any failure renews it.
            retry, redirect = remaining or retry, None

    def _fetch_once(self, redirect: SplitResult | None, offset: int, size: int) -> Window:
        with self._answer(redirect, offset, size) as response:
            if not self._has_content(response):
                return Window(0, b"")
            read = _read_range if _is_range(response) else _read_from_start
            window, file_size = read(response, offset, size)
            self._require_the_file(response, window, file_size)
            return window

    def _stream_once(
        self, redirect: SplitResult | None, offset: int, size: int
    ) -> Generator[Window]:
        """Yield one answer from `offset` on. Every check is made before the first window."""
        with self._answer(redirect, offset, size) as response:
            if not self._has_content(response):
                yield Window(0, b"")
                return
            is_first = self._version is None
            if _is_range(response):
                position, end, file_size = _stated_range(response, offset)
                end = min(end, offset + size)
            else:
                self.has_ranges = False
                position, file_size = 0, self._whole_size(response)
                end = file_size
            if not is_first:  # Notice a changed file now, before the long read up to `offset`.
                self._require_unchanged(_version(response, file_size))
            while position < offset and (skipped := self._read_chunk(response, offset - position)):
                position += len(skipped)
            wanted = min(end - offset, _PROGRESS_BYTES)
            window = Window(offset, _read_body(response, wanted, enough=wanted))
            self.streamed_bytes += len(window.data)
            if len(window.data) < wanted:
                if not (is_first and file_size == _UNKNOWN_SIZE):
                    raise exceptions.ProtocolError("the body ended early")
                file_size = window.end  # No size was stated, and the whole file has arrived.
            self._require_the_file(response, window, file_size)
            yield window
            while data := self._read_chunk(response, end - window.end):
                yield (window := Window(window.end, data))

    def _whole_size(self, response: BaseHTTPResponse) -> int:
        """Return the size of a file that is sent whole, or `_UNKNOWN_SIZE` if no answer gave it."""
        if response.length_remaining is not None:
            return response.length_remaining
        return self.size if self._version else _UNKNOWN_SIZE

    def _read_chunk(self, response: BaseHTTPResponse, limit: int) -> bytes:
        data = response.read1(min(limit, _CHUNK_BYTES), decode_content=False)
        self.streamed_bytes += len(data)
        return data

    @contextmanager
    def _answer(
        self, redirect: SplitResult | None, offset: int, size: int
    ) -> Iterator[BaseHTTPResponse]:
        """Ask for a range and follow redirects. Yield the response, with its body still unread."""
        origin = urlsplit(f"{self.url.scheme}://{self.url.host}{self.url.path}{self.url.query}")
        url = redirect or origin
        for _ in range(_MAX_REDIRECTS + 1):
            request = Request(url.geturl())
            self._cookies.add_cookie_header(request)
            headers = {"Range": f"bytes={offset}-{offset + size - 1}", **request.unredirected_hdrs}
            if authorization := _authorization(url, origin, self.url.userinfo):
                headers["Authorization"] = authorization
            with _get(url, headers, _timeout_seconds()) as response:
                self._cookies.extract_cookies(response, request)  # type: ignore[arg-type]
                if not (location := response.get_redirect_location()):
                    yield response
                    self._redirect = None if url == origin else url
                    return
            # http.client decoded the header as Latin-1.
            url = urlsplit(urljoin(url.geturl(), quote(location, _URL_CHARACTERS, "latin-1")))
            if url.scheme not in HTTP_SCHEMES:
                raise OSError(errno.EIO, "the server redirects to a URL that is not http or https")
        raise OSError(errno.EIO, f"the server redirects more than {_MAX_REDIRECTS} times")

    def _has_content(self, response: BaseHTTPResponse) -> bool:
        """Return False if the file has no bytes to send, and raise if the answer is a refusal."""
        headers = response.headers
        if response.status == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
            # The file is empty, or shorter than the first request, or it has shrunk since.
            is_first = self._version is None
            stated = _UNSATISFIED_RANGE.fullmatch(headers.get("Content-Range", ""))
            self._require_unchanged(Version(int(stated[1]) if stated else 0))
            if is_first:
                return False
        if response.status not in (HTTPStatus.OK, HTTPStatus.PARTIAL_CONTENT):
            raise _StatusError(response)
        if _COMPRESSION.search(headers.get("Content-Encoding", "")):
            raise _unusable("the server sends the file compressed")
        return True

    def _require_the_file(self, response: BaseHTTPResponse, window: Window, file_size: int) -> None:
        """Raise if an answer is a web page, or is from another version of the file."""
        if (
            response.headers.get("Content-Type", "").lower().startswith("text/html")
            and window.offset == 0
            and _WEB_PAGE.match(window.data)
            and not self.url.path.lower().endswith((".html", ".htm"))
        ):
            advice = "give the URL of the raw file, with credentials if it needs them"
            raise OSError(errno.EIO, f"the server sends an HTML page, not the file; {advice}")
        self._require_unchanged(_version(response, file_size))


class _Connection(HTTPConnection):
    """Takes the path and query from a `:path` header, and sends them unchanged.

    In a URL, urllib3 would turn `%3d` into `%3D`, which breaks a signature, and log the query.
    """

    def request(self, method: str, url: str, **options: Any) -> None:  # type: ignore[override]
        headers = dict(options.pop("headers"))
        target = url.removesuffix("/") + headers.pop(":path")
        super().request(method, target, headers=headers, **options)


class _TlsConnection(_Connection, HTTPSConnection):
    pass


@cache
def _pool_manager(process_id: int, scheme: str, proxy: Url | None) -> urllib3.PoolManager:
    """Return this process's pools, because a forked child must not use its parent's sockets."""
    options: dict[str, Any] = {"num_pools": 100, "maxsize": _KEPT_CONNECTIONS, "retries": False}
    if scheme == "https":  # otherwise each connection would load the certificates again
        options["ssl_context"] = ssl.create_default_context()
    if proxy is None:
        return urllib3.PoolManager(**options)
    if proxy.scheme not in HTTP_SCHEMES:
        raise OSError(errno.EIO, f"the proxy {proxy} is not an http or https proxy")
    login = {"Proxy-Authorization": _basic(proxy.userinfo)} if proxy.userinfo else {}
    return urllib3.ProxyManager(f"{proxy.scheme}://{proxy.host}", proxy_headers=login, **options)


@contextmanager
def _get(url: SplitResult, headers: dict[str, str], timeout: float) -> Iterator[BaseHTTPResponse]:
    """Send one request, and yield the response with its body still unread."""
    name, colon, port = url.netloc.rpartition("@")[2].partition(":")
    root = f"{url.scheme}://{name.encode('idna').decode()}{colon}{port}/"
    target = (url.path or "/") + (f"?{url.query}" if url.query else "")
    headers = {**_HEADERS, **headers, ":path": quote(os.fsencode(target), _URL_CHARACTERS)}
    manager = _pool_manager(os.getpid(), url.scheme, _proxy_for(url))
    pool: Any = manager.connection_from_url(root)
    pool.ConnectionCls = _TlsConnection if pool.scheme == "https" else _Connection
    response = manager.urlopen(
        "GET", root, headers=headers, timeout=timeout, redirect=False, preload_content=False
    )
    try:
        yield response
        if response.get_redirect_location() and response.length_remaining in range(_CHUNK_BYTES):
            response.drain_conn()  # so that the connection can be used again
    finally:
        response.close()
        response.release_conn()


def _timeout_seconds() -> float:
    """Return how long a server may send nothing."""
    setting = os.environ.get("MODELFMT_TIMEOUT") or "20"
    with suppress(ValueError):
        if 0 < (seconds := float(setting)) < math.inf:
            return seconds
    raise UsageError(f"MODELFMT_TIMEOUT must be a positive number of seconds: {setting!r}")


def _proxy_for(url: SplitResult) -> Url | None:
    """Return the proxy that the environment names for a URL, by curl's rules."""
    proxies, (scheme, host, port) = getproxies(), _endpoint(url)
    proxy = proxies.get(scheme) or proxies.get("all")
    if not proxy or proxy_bypass(f"{host}:{port}") or proxy_bypass(host):
        return None
    return Url.parse(proxy if "://" in proxy else f"http://{proxy}")


def _endpoint(url: SplitResult) -> tuple[str, str, int]:
    return url.scheme, url.hostname or "", url.port or (443 if url.scheme == "https" else 80)


def _authorization(url: SplitResult, origin: SplitResult, userinfo: str) -> str | None:
    """Return the credentials for `url`, which is the user's URL `origin` or a redirect from it."""
    if url.username:  # a redirect that brings its own
        return _basic(url.netloc.rpartition("@")[0])
    start, end = _endpoint(origin), _endpoint(url)
    is_upgrade = (start, end) == (("http", origin.hostname, 80), ("https", origin.hostname, 443))
    if end != start and not is_upgrade:
        return None
    if userinfo:
        return _basic(userinfo)
    token = os.environ.get("HF_TOKEN", "").strip()
    return f"Bearer {token}" if token and end == ("https", _HUGGING_FACE, 443) else None


def _basic(userinfo: str) -> str:
    pair = userinfo if ":" in userinfo else f"{userinfo}:"
    return f"Basic {b64encode(unquote_to_bytes(os.fsencode(pair))).decode()}"


def _version(response: BaseHTTPResponse, file_size: int) -> Version:
    tag = response.headers.get("ETag", "").removeprefix("W/")
    return Version(file_size, tag, response.headers.get("Last-Modified"))


def _is_range(response: BaseHTTPResponse) -> bool:
    return response.status == HTTPStatus.PARTIAL_CONTENT or "Content-Range" in response.headers


def _stated_range(response: BaseHTTPResponse, offset: int) -> tuple[int, int, int]:
    """Return the start and the end of the range that the server chose, and the file's size."""
    stated = _CONTENT_RANGE.fullmatch(response.headers.get("Content-Range", ""))
    if not stated:
        raise _unusable("the server does not state the range and the size")
    first, last, file_size = map(int, stated.groups())
    if file_size == 0:
        return 0, 0, 0
    if not offset - UNASKED_BYTES <= first <= offset <= last < file_size:
        raise _unusable("the server sends other bytes than were asked for")
    if response.length_remaining not in (None, last + 1 - first):
        raise _unusable(_WRONG_LENGTH)
    return first, last + 1, file_size


def _read_range(response: BaseHTTPResponse, offset: int, size: int) -> tuple[Window, int]:
    """Return the range that the server chose to send, and the file's size."""
    start, end, file_size = _stated_range(response, offset)
    if file_size == 0:
        return Window(0, b""), 0
    wanted = min(end, offset + size) - start
    limit = wanted + 1 if end <= offset + size else wanted  # one more shows a body that is too long
    enough = min(offset - start + _PROGRESS_BYTES, wanted)
    data = _read_body(response, limit, enough=enough)
    if len(data) < enough:  # without a Content-Length, urllib3 cannot tell
        raise exceptions.ProtocolError("the body ended early")
    if len(data) > wanted:
        raise _unusable(_WRONG_LENGTH)
    return Window(start, data), file_size


def _read_from_start(response: BaseHTTPResponse, offset: int, size: int) -> tuple[Window, int]:
    """From a server that ignores Range, take a small file whole, or the start of a large one."""
    file_size = response.length_remaining
    if file_size is None:
        data = _read_body(response, UNASKED_BYTES + 1, enough=UNASKED_BYTES + 1)
        if len(data) <= UNASKED_BYTES:
            return Window(0, data), len(data)
    elif offset <= UNASKED_BYTES:
        limit = file_size if file_size <= UNASKED_BYTES else offset + size
        return Window(0, _read_body(response, limit, enough=offset + _PROGRESS_BYTES)), file_size
    raise _unusable("the server cannot send parts of a file (no Range)")


def _read_body(response: BaseHTTPResponse, limit: int, *, enough: int) -> bytes:
    """Read up to `limit` bytes, taking memory only as they arrive.

    If the connection fails after `enough` bytes, they are returned. The next request then starts
    from the byte reached, and has all its retries.
    """
    body = io.BytesIO()
    try:
        while chunk := response.read1(min(limit - body.tell(), _CHUNK_BYTES), decode_content=False):
            body.write(chunk)
    except exceptions.HTTPError:
        if body.tell() < enough:
            raise
    return body.getvalue()


def _unusable(cause: str) -> OSError:
    return OSError(errno.EIO, f"{cause}; download the file, and give its path")


def _wait_to_retry(retry: Retry, error: Exception) -> Retry | None:
    """If `error` deserves another attempt, wait for it and return the retries that remain."""
    response = error.response if isinstance(error, _StatusError) else None
    try:
        if response and retry.is_retry("GET", response.status):
            retry = retry.increment("GET", response=response)
        elif isinstance(error, exceptions.HTTPError):
            retry = retry.increment("GET", error=error)
        else:
            return None
    except exceptions.MaxRetryError:
        return None
    try:
        retry.sleep(response)
    except (exceptions.InvalidHeader, ValueError):  # Retry-After is neither a number nor a date
        retry.sleep()
    return retry


def _explain(error: BaseException, peer: str = "server") -> tuple[int, str]:
    """Return an errno and a cause in our own words, since others' may hold credentials."""
    match error:
        case _StatusError():
            return _explain_status(error.response.status, peer)
        case exceptions.ProxyError():
            return _explain(error.original_error, "proxy")
        case exceptions.NameResolutionError():
            return errno.EHOSTUNREACH, f"cannot connect to the {peer}: its name is not known"
        case exceptions.NewConnectionError():
            code = getattr(error.__cause__, "errno", None) or errno.ECONNREFUSED
            return code, f"cannot connect to the {peer}: {os.strerror(code)}"
        case exceptions.TimeoutError():
            cause = f"the {peer} sent nothing for {_timeout_seconds():g} s"
            return errno.ETIMEDOUT, f"{cause}; set MODELFMT_TIMEOUT to wait longer"
        case exceptions.SSLError(args=[ssl.SSLCertVerificationError()]):
            return errno.EIO, f"the {peer}'s certificate is not trusted, or is for another host"
        case exceptions.SSLError():
            return errno.EIO, f"the TLS connection to the {peer} failed"
        case ValueError():
            return errno.EINVAL, "this URL, its redirect, the proxy's URL or HF_TOKEN is not valid"
        case OSError(errno=int(code), strerror=str(cause)):
            return code, cause
    if refusal := re.search(r"Tunnel connection failed: (\d{3})", str(error)):
        return _explain_status(int(refusal[1]), "proxy")
    if {BadStatusLine, LineTooLong} & set(map(type, error.args)):
        return errno.EIO, f"the {peer}'s answer is not valid HTTP"
    return errno.ECONNRESET, "the connection broke before the answer was complete; try again"


def _explain_status(status: int, peer: str) -> tuple[int, str]:
    phrase = next((known.phrase for known in HTTPStatus if known == status), "")
    cause = f"the {peer} answers {status} {phrase}".rstrip()
    if status in (401, 403, 407):
        return errno.EACCES, f"{cause}; the credentials are missing, wrong or expired"
    return errno.ENOENT if status in (404, 410) else errno.EIO, cause
