"""The place where a run is kept: a local directory, or a prefix in a bucket.

A run needs four operations: list a folder, and read, write or delete a whole file. It does not need
a write to be atomic. docs/formats.md states the requirements.
"""

from __future__ import annotations

import abc
import contextlib
import copy
import ctypes
import fcntl
import os
import re
import secrets
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any
from urllib.parse import unquote, urlsplit

from ..caching import cached_property
from ..files import local_path, prepared_path, write_atomically
from ..notices import first_line
from ..threads import is_background_thread
from ..urls import Address, as_url, check_password_is_delimited, is_url, without_credentials

if TYPE_CHECKING:
    import pyarrow as pa

_GCS_RETRY_SECONDS = 20  # Google's client would otherwise retry each request for 15 minutes
# Arrow raises OSError for nearly everything, so only the text shows that an error is temporary.
_OUTAGE = re.compile(
    r"network|connect|resolve host|timed? ?out|deadline|unavailable|exhausted|slow_?down|busy"
    r"|internal|transport|curl|(?:status|code)\W{0,3}(?:408|429|5\d\d)\b",
    re.IGNORECASE,
)


def folder_at(address: Address | Folder) -> Folder:
    """Return the folder for a path or a URL. This does not access it."""
    if isinstance(address, Folder):
        return address
    if not is_url(address):
        return Directory(local_path(address))
    url = as_url(address)
    return Directory(Path(unquote(urlsplit(url).path))) if url.startswith("file:") else Bucket(url)


def write_to_url(url: Address, content: bytes) -> None:
    """Write one file, given its full URL."""
    base, separator, query = as_url(url).partition("?")
    folder, _, name = base.rpartition("/")
    folder_at(f"{folder}{separator}{query}").write(unquote(name), content)


class Folder(abc.ABC):
    """A folder of files, whose names may contain slashes.

    `str(folder)` has no credentials. `address`, which is a Path or a URL, has them.
    """

    address: Any
    is_remote: bool

    @abc.abstractmethod
    def __truediv__(self, name: str) -> Folder: ...

    @abc.abstractmethod
    def prepared(self) -> Folder:
        """Make the folder ready for writing, and return it. Raise if it cannot be written to."""

    @abc.abstractmethod
    def names(self) -> list[str]:
        """Return the names of the folder's files, and perhaps of its subfolders.

        A folder that does not exist is empty.
        """

    @abc.abstractmethod
    def contents(self) -> tuple[list[str], list[str]]:
        """Return all names in the folder, and the names of its subfolders, without links."""

    @abc.abstractmethod
    def open(self, name: str) -> pa.NativeFile:
        """Open a file for reading at any position."""

    @abc.abstractmethod
    def size_and_time(self, name: str) -> tuple[int, float]:
        """Return a file's size, and when it was written. Raise OSError if it does not exist."""

    @abc.abstractmethod
    def _put(self, name: str, content: bytes) -> None: ...

    @abc.abstractmethod
    def _delete(self, name: str) -> None: ...

    def lock(self, name: str) -> IO[bytes] | None:
        """Lock a file until the returned object is closed, or return None if there are no locks.

        Raise BlockingIOError if the file is already locked.
        """
        return None

    def has(self, name: str) -> bool:
        """Return whether a file exists.

        With credentials for one prefix, S3 reports a missing file as forbidden. So only a listing
        can show that a file is missing.
        """
        try:
            self.size_and_time(name)
        except (ConnectionError, TimeoutError):
            raise
        except OSError:
            subfolder, _, base_name = name.rpartition("/")
            return base_name in (self / subfolder if subfolder else self).names()
        return True

    def read(self, name: str) -> bytes:
        """Return a file's content."""
        with self.open(name) as file:
            return file.read()

    def write(self, name: str, content: bytes) -> None:
        """Write a file. If this raises or the process dies, a part of the file may be left."""
        self._put(name, content)
        if (size := self.size_and_time(name)[0]) != len(content):
            raise OSError(
                f"only {size:,} of the {len(content):,} bytes of {name} were stored; "
                "check that the storage has free space"
            )

    def replace(self, name: str, content: bytes, old_names: Iterable[str]) -> None:
        """Write a file, read it back, and only then delete the files that it replaces."""
        self._put(name, content)
        if self.read(name) != content:
            raise OSError(f"{name} was corrupted in storage: reading it back gave different bytes")
        for old in old_names:
            self.remove(old)

    def remove(self, name: str) -> None:
        """Delete a file, if it exists."""
        try:
            self._delete(name)
        except FileNotFoundError:
            pass
        except OSError:
            if self.has(name):
                raise

    def exists(self) -> bool:
        """Return whether the folder exists. A bucket has no directories, so any prefix does."""
        return self.is_remote or self.address.is_dir()

    def resolved(self) -> Folder:
        """Return the same folder, with an absolute path that has no links."""
        return self if self.is_remote else Directory(self.address.resolve())

    def path_of(self, name: str) -> Any:
        """Return a file's address for a user to see: a Path, or a URL without credentials."""
        return f"{self}/{name}" if self.is_remote else self.address / name

    def __repr__(self) -> str:
        return without_credentials(self.address)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Folder) and self.address == other.address

    def __hash__(self) -> int:
        return hash(self.address)


class Directory(Folder):
    """A local or mounted directory. Files are synced and renamed into place, and can be locked.

    It calls `os` directly, because Arrow's local file system reads the metadata of every file that
    it lists, which makes a large run several times slower to list.
    """

    is_remote = False

    def __init__(self, path: Path) -> None:
        self.address = path

    def __truediv__(self, name: str) -> Directory:
        return Directory(self.address / name)

    def prepared(self) -> Directory:
        return Directory(prepared_path(self.address))

    def names(self) -> list[str]:
        try:
            return os.listdir(self.address)
        except (FileNotFoundError, NotADirectoryError):
            return []

    def contents(self) -> tuple[list[str], list[str]]:
        try:
            found = list(os.scandir(self.address))
        except OSError:
            return [], []
        subfolders = [entry.name for entry in found if entry.is_dir(follow_symlinks=False)]
        return [entry.name for entry in found], subfolders

    def open(self, name: str) -> pa.NativeFile:
        import pyarrow as pa

        return pa.OSFile(os.path.join(self.address, name))

    def size_and_time(self, name: str) -> tuple[int, float]:
        found = (self.address / name).stat()
        return found.st_size, found.st_mtime

    def lock(self, name: str) -> IO[bytes] | None:
        with contextlib.ExitStack() as cleanup:
            try:
                self.address.mkdir(parents=True, exist_ok=True)
                file = cleanup.enter_context((self.address / name).open("ab"))
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise
            except OSError:  # some network file systems and mounted buckets have no locks
                return None
            cleanup.pop_all()
        return file

    def _put(self, name: str, content: bytes) -> None:
        (path := self.address / name).parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, lambda draft: draft.write_bytes(content))

    def _delete(self, name: str) -> None:
        (self.address / name).unlink()


class Bucket(Folder):
    """A prefix in any file system that pyarrow opens by URL. Files are written in place.

    An outage raises ConnectionError. No error message contains a secret.
    """

    is_remote = True

    def __init__(self, url: str, parent: tuple[Bucket, str] | None = None) -> None:
        self.address, self._parent = url, parent

    def __reduce__(self) -> tuple[Any, ...]:
        return Bucket, (self.address, self._parent)

    def __truediv__(self, name: str) -> Bucket:
        base, separator, query = self.address.partition("?")
        return Bucket(f"{base.rstrip('/')}/{name}{separator}{query}", (self, name))

    def prepared(self) -> Bucket:
        probe = f".probe-{secrets.token_hex(4)}"
        try:
            self._put(probe, b"")
            self.remove(probe)
        except OSError as error:
            raise type(error)(f"cannot write to {self}: {error}") from None
        return self

    def names(self) -> list[str]:
        return [one.base_name for one in self._list(recursive=False)]

    def contents(self) -> tuple[list[str], list[str]]:
        system, path = self._client
        # On GCS, Arrow lists only those subfolders that some tool has given a marker object.
        found = self._list(recursive=system.type_name == "gcs")
        entries = [(one.path.removeprefix(f"{path}/").partition("/"), one.is_file) for one in found]
        subfolders = {name for (name, slash, _), is_file in entries if slash or not is_file}
        return sorted({name for (name, _, _), _ in entries}), sorted(subfolders)

    def open(self, name: str) -> pa.NativeFile:
        import pyarrow as pa

        with self._access() as (system, path):
            # A seekable GCS file sends its first request while it holds the GIL. During an outage
            # that would stop the training thread too, so background threads read the whole file.
            if system.type_name != "gcs" or not is_background_thread():
                return system.open_input_file(f"{path}/{name}")
        return pa.BufferReader(self.read(name))

    def read(self, name: str) -> bytes:
        with (
            self._access() as (system, path),
            system.open_input_stream(f"{path}/{name}", compression=None) as file,
        ):
            return file.read()

    def size_and_time(self, name: str) -> tuple[int, float]:
        with self._access() as (system, path):
            found = system.get_file_info(f"{path}/{name}")
        if not found.is_file:
            raise FileNotFoundError(f"{self}/{name} does not exist")
        return found.size, (found.mtime_ns or 0) / 1e9

    def _list(self, recursive: bool) -> list[Any]:
        import pyarrow.fs

        with self._access() as (system, path):
            return system.get_file_info(pyarrow.fs.FileSelector(path, True, recursive))

    def _put(self, name: str, content: bytes) -> None:
        with self._access() as (system, path):
            file = system.open_output_stream(f"{path}/{name}", compression=None)
            try:
                with file:
                    file.write(content)
            except BaseException:
                # Never destroy a stream that failed to close. Its destructor would try again while
                # it holds the GIL, and would print the error with the URL's signature.
                ctypes.pythonapi.Py_IncRef(ctypes.py_object(file))
                raise

    def _delete(self, name: str) -> None:
        self.size_and_time(name)  # Azure's client can stall for seconds on deleting a missing file
        with self._access() as (system, path):
            system.delete_file(f"{path}/{name}")

    @cached_property
    def _client(self) -> tuple[Any, str]:
        """Arrow's file system, and this folder's path in it. Creating it may send a request."""
        import pyarrow.fs

        if self._parent:
            system, path = self._parent[0]._client
            return system, f"{path}/{self._parent[1]}"
        url = self.address
        check_password_is_delimited(url)
        if url.startswith(("gs:", "gcs:")) and "retry_limit_seconds=" not in url:
            url += f"{'&' if '?' in url else '?'}retry_limit_seconds={_GCS_RETRY_SECONDS}"
        try:
            system, path = pyarrow.fs.FileSystem.from_uri(url)
        except (ValueError, OSError, NotImplementedError, ImportError) as error:
            reason = first_line(str(error).replace(url, str(self)))
            if isinstance(error, OSError) and _OUTAGE.search(reason):
                raise ConnectionError(reason) from None
            if str(self) != self.address:  # the rest of the text may quote a part of a secret
                reason = reason.partition(":")[0].partition("'")[0]
            raise ValueError(f"cannot open {self}: {reason}") from None
        if system.type_name == "s3":
            # A copy has pyarrow's default of three attempts for each request. `from_uri` allows
            # eleven, and Python cannot exit while a request is being retried.
            system = copy.copy(system)
        return system, path.rstrip("/")

    @contextlib.contextmanager
    def _access(self) -> Iterator[tuple[Any, str]]:
        """Yield the client, and translate the errors that using it raises."""
        import pyarrow as pa

        client = self._client
        try:
            yield client
        except (OSError, pa.ArrowException) as error:
            # Paths and URLs are quoted, and could contain any of the words that are searched for.
            is_outage = _OUTAGE.search(re.sub(r"'\S*'|\S*/\S*", "", str(error)))
            error_type = ConnectionError if is_outage else OSError
            error_type = FileNotFoundError if isinstance(error, FileNotFoundError) else error_type
            raise error_type(first_line(error)) from None
