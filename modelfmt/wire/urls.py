"""URLs as users type them, and the part of one that is safe to show.

`urllib.parse` does not serve here. People paste passwords that hold a raw `/`, `?` or `#`, and the
standard would take part of such a password for the host or the path, which messages then print.
"""

from __future__ import annotations

import re
from dataclasses import dataclass, field, replace
from urllib.parse import quote, unquote

HTTP_SCHEMES = ("http", "https")
_BUCKET_SCHEMES = ("s3", "s3a", "gs", "gcs", "hf")

_SCHEME = r"[A-Za-z][A-Za-z0-9+.-]+"  # A single letter is a Windows drive.
_HOST = r"(?:\[[^\]/]*\]|[^/?#@:]*)(?::\d*)?"
_NUMERIC_HOST = r"(?:localhost|\d+(?:\.\d+){3}|\[[^\]/]*\])(?::\d+)?"

START = re.compile(rf"(?:\w+::)*{_SCHEME}://")
CHAIN_LINK = re.compile(rf"::(?={_SCHEME}://)")  # fsspec chains URLs: `zip://a::s3://b`.

# The first form is the standard's. If it finds no host, the password holds a raw /, ? or #.
_AUTHORITIES = (
    re.compile(rf"(?:(?P<userinfo>[^/?#]*)@)?(?P<host>{_HOST})(?=/|[^@]*\Z)(?![^/?#])"),
    re.compile(rf"(?s)(?P<userinfo>.*?)@(?P<host>{_HOST})(?=/|[^@]*\Z)(?![^/?#])"),
    re.compile(r"(?s)(?:(?P<userinfo>.*)@)?(?P<host>[^/?#]*)"),
)
_LATER_HOST = re.compile(rf"(?s).*@{_HOST}/")
# This finds a URL in a message. pathlib leaves one slash after the scheme, and a password may hold
# a space.
_IN_TEXT = re.compile(
    rf"(?<![A-Za-z0-9])({_SCHEME}:)(//?)((?:[^\s/:@]+:(?!\d+/)\S.*?@(?=[^\s/@]+/))?\S*?)"
    r"""(?=[:;,'")]*(?:\s|\Z))"""
)


@dataclass(frozen=True)
class Url:
    """A URL's parts as they were typed. `str` and `repr` give no user, password or query.

    `host` includes the port. `query` is all that follows the path, from its `?` or `#`.
    """

    scheme: str
    userinfo: str = field(repr=False)
    host: str = field(repr=False)
    path: str = field(repr=False)
    query: str = field(repr=False)

    @classmethod
    def parse(cls, text: str) -> Url:
        scheme, _, rest = text.partition("://")
        authority = next(match for form in _AUTHORITIES if (match := form.match(rest)))
        rest = rest[authority.end() :]
        path = re.split(_end_of_path(scheme.lower()), rest, maxsplit=1)[0]
        userinfo = authority["userinfo"] or ""
        return cls(scheme.lower(), userinfo, authority["host"], path, rest[len(path) :])

    def __str__(self) -> str:
        if self._host_may_be_a_secret():
            if _LATER_HOST.match(self.query):
                return f"{self.scheme}://..."
            if doubtful := _LATER_HOST.match(self.path):
                return f"{self.scheme}://.../{self.path[doubtful.end() :]}"
        # A port that is not a number is a password whose host was left out.
        host = self.host if re.fullmatch(_HOST, self.host) else "..."
        return f"{self.scheme}://{host}{self.path}"

    def in_full(self) -> str:
        """Return the URL with its secrets, to be requested and never shown."""
        userinfo = f"{self.userinfo}@" if self.userinfo else ""
        return f"{self.scheme}://{userinfo}{self.host}{self.path}{self.query}"

    @property
    def file_name(self) -> str:
        name = (self.host + self.path).rpartition("/")[2]
        return unquote(name) if self.scheme in HTTP_SCHEMES else name

    def sibling(self, name: str) -> Url:
        """Return the URL of a file in the same folder. It keeps the query, which may be a token."""
        if self.scheme in HTTP_SCHEMES:
            name = quote(name, errors="replace")
        elif "/" not in self.path:  # `memory://name` has no folder.
            return replace(self, host=name, path="")
        return replace(self, path=f"{self.path.rpartition('/')[0]}/{name}")

    def _host_may_be_a_secret(self) -> bool:
        """`me:12/34@host/a` is a valid URL of the host `me`, but was hardly meant as one."""
        if re.fullmatch(_NUMERIC_HOST, self.host):
            return False
        may_be_a_token = self.scheme in HTTP_SCHEMES and "." not in self.host
        return bool(self.userinfo) or ":" in self.host or may_be_a_token


def _end_of_path(scheme: str) -> str:
    """Return a pattern for where the query starts. Only the web's URLs have a `#` fragment."""
    if scheme in _BUCKET_SCHEMES:  # A key may hold any character, but `?name=` may be a secret.
        return r"\?(?=[\w.-]+=)"
    return "[?#]" if scheme in (*HTTP_SCHEMES, "file") else r"\?"


def shown(url: str) -> str:
    """Return a URL, or a chain of them, without user, password and query."""
    return "::".join(
        str(Url.parse(link)) if "://" in link else link for link in CHAIN_LINK.split(url)
    )


def without_credentials(message: str) -> str:
    """Return a message with the secrets removed from every URL in it."""

    def cleaned(match: re.Match[str]) -> str:
        scheme, slashes, rest = match.groups()
        if not re.search("[@?#]", rest):
            return match[0]
        return shown(f"{scheme}//{rest}").replace("//", slashes, 1)

    return _IN_TEXT.sub(cleaned, message)
