"""Helpers to recognize URLs, and to remove their secrets before they reach a message or a file."""

from __future__ import annotations

import os
import re
from urllib.parse import urlsplit

Address = str | os.PathLike[str]
"""A local path or a URL."""

_SCHEME = re.compile(r"([A-Za-z][\w+.-]+):/+")  # `Path` shortens the "//" to one slash
_URL_IN_TEXT = re.compile(r"\b[A-Za-z][\w+.-]+://[^\s'\"]+")
# In these schemes, the name before "@" is a container, an account or a login, and is not secret.
_SCHEMES_WITH_PUBLIC_USER = "abfs", "abfss", "hdfs", "viewfs"
_SCHEMES_WITHOUT_PORT = "s3", "gs", "gcs"
_HIDDEN = "…"  # replaces everything after the scheme, if the end of a password is unclear
_HOST_WITH_PORT = re.compile(r"[^:]*:\d{2,5}|\[.*\](:\d+)?")


def is_url(path: Address) -> bool:
    """Return whether a path starts with a scheme, such as `s3://`."""
    return bool(_SCHEME.match(os.fspath(path)))


def as_url(path: Address) -> str:
    """Return a URL as text, restoring the slashes that `pathlib.Path` removes."""
    text = os.fspath(path)
    return _SCHEME.sub(r"\1:///" if text.startswith("file:") else r"\1://", text, count=1)


def without_credentials(path: Address) -> str:
    """Remove a URL's access key, password and query, which may hold a token.

    If an "@" follows in the path or the query, it may be the real end of the password. Only the
    scheme is kept then.

    >>> without_credentials("s3://key:p@ss/word@bucket/run")
    's3://…'
    >>> without_credentials("s3://key:se/cret@bucket/run?session_token=abc")
    's3://bucket/run'
    >>> without_credentials("abfs://container:secret@account.dfs.core.windows.net/run")
    'abfs://container@account.dfs.core.windows.net/run'
    >>> without_credentials("hdfs://namenode:8020/runs/llama@v2")
    'hdfs://namenode:8020/runs/llama@v2'
    """
    if not is_url(path):
        return os.fspath(path)
    url = as_url(path)
    scheme = url.partition(":")[0].lower()
    try:
        parts = urlsplit(url, allow_fragments=False)
    except ValueError:  # such as a bracket in a password
        if "@" in url.partition("?")[2]:
            return f"{scheme}://{_HIDDEN}"
        return f"{scheme}://{url.partition('://')[2].rpartition('@')[2].partition('?')[0]}"
    if scheme in ("abfs", "abfss") and "=@" in parts.path:  # an account key ends with "="
        return without_credentials(f"{scheme}://{url.partition('=@')[2]}")
    host = parts.netloc.rpartition("@")[2]
    has_port = scheme not in _SCHEMES_WITHOUT_PORT and _HOST_WITH_PORT.fullmatch(host)
    rest = f"{parts.path}?{parts.query}"
    if ":" in host and not has_port and "@" in rest:
        # An unescaped "/" or "?" in the password made the parser take the password for a port.
        return without_credentials(f"{scheme}://:@{rest.partition('@')[2]}")
    if parts.password is not None and "@" in rest:
        return f"{scheme}://{_HIDDEN}"
    user = f"{parts.username}@" if parts.username and scheme in _SCHEMES_WITH_PUBLIC_USER else ""
    return f"{scheme}://{user}{host}{parts.path}"


def check_password_is_delimited(url: str) -> None:
    """Raise `ValueError` if it is unclear at which "@" a URL's password ends.

    A storage client would take the rest of the password for a bucket and a path, and would then
    send it in requests and quote it in errors.
    """
    if (shown := without_credentials(url)).endswith(f"://{_HIDDEN}"):
        raise ValueError(
            f'cannot open {shown}: the URL has more than one "@", so it is unclear where its '
            'password ends. Write "@" as %40 in the password, the path and the query'
        )


def text_without_credentials(text: str) -> str:
    """Remove the secrets of every URL in a text, such as the error message of a storage client."""
    return _URL_IN_TEXT.sub(lambda url: without_credentials(url[0]), text)
