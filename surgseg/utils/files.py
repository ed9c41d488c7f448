"""File system helpers: directory listings, checksums, locks and atomic writes."""

import hashlib
import os
import re
import shutil
import uuid
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import chain, count
from pathlib import Path
from tempfile import TemporaryFile

from filelock import FileLock, Timeout
from natsort import natsort_keygen, ns
from natsort.natsort import NatsortOutType
from platformdirs import user_cache_path

IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".tif", ".tiff", ".webp")
_natsort_key = natsort_keygen(alg=ns.IGNORECASE)


def get_natural_sort_key(name: object) -> NatsortOutType:
    """Compute a case-insensitive sort key that orders `frame2` before `frame10`.

    Args:
        name: A string, or an object that is compared by its `str`.

    Returns:
        The key, for `sorted`.
    """
    return _natsort_key(str(name))


def list_files(directory: Path, suffixes: Collection[str] = IMAGE_SUFFIXES) -> list[Path]:
    """List the files of a directory, excluding hidden files.

    Args:
        directory: The directory, which need not exist.
        suffixes: Lowercase file extensions to include, with the leading dot.

    Returns:
        The paths in natural order.
    """
    return [path for path in _list_visible(directory) if path.suffix.lower() in suffixes and path.is_file()]


def list_directories(directory: Path) -> list[Path]:
    """List the subdirectories of a directory, excluding hidden ones.

    Args:
        directory: The directory, which need not exist.

    Returns:
        The paths in natural order.
    """
    return [path for path in _list_visible(directory) if path.is_dir()]


def _list_visible(directory: Path) -> list[Path]:
    paths = directory.iterdir() if directory.is_dir() else ()
    visible = (path for path in paths if not path.name.startswith((".", "__MACOSX")))
    return sorted(visible, key=lambda path: get_natural_sort_key(path.name))


def get_cache_directory() -> Path:
    """Locate the cache of decoded frames and converted networks.

    Returns:
        `$SURGSEG_CACHE` if it is set, otherwise the platform's user cache directory.
    """
    return Path(os.environ.get("SURGSEG_CACHE") or user_cache_path("surgseg"))


def compute_checksum(content: Path | Sequence[Path]) -> str:
    """Compute the SHA-256 of one file, or of several files and their names.

    Args:
        content: A file, or an ordered sequence of files.

    Returns:
        The hexadecimal digest.
    """
    if isinstance(content, Path):
        with content.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    listing = "".join(f"{compute_checksum(path)} {path.name}\n" for path in content)
    return hashlib.sha256(os.fsencode(listing)).hexdigest()


def check_writable(directory: Path) -> None:
    """Check, without side effects, that a directory is writable or can be created.

    Args:
        directory: The output directory, which need not exist.

    Raises:
        NotADirectoryError: The path or its nearest existing ancestor is not a directory.
        OSError: That directory is not writable.
    """
    directory = directory.absolute()
    existing = next(path for path in (directory, *directory.parents) if os.path.lexists(path))
    if not existing.is_dir():
        raise NotADirectoryError(f"{existing} is not a directory; choose another output path.")
    try:
        TemporaryFile(dir=existing).close()
    except OSError as error:
        raise OSError(f"Cannot write in {existing} ({error.strerror}); choose another output path.") from error


def find_unused_path(path: Path) -> Path:
    """Find a path that does not exist.

    Args:
        path: The preferred path.

    Returns:
        The first unused path of `name`, `name-2`, `name-3` and so on.
    """
    numbered = (path.with_name(f"{path.name}-{number}") for number in count(2))
    return next(candidate for candidate in chain([path], numbered) if not os.path.lexists(candidate))


@contextmanager
def lock_path(path: Path) -> Iterator[None]:
    """Hold an exclusive advisory lock on a path, across threads and processes. The lock is not reentrant.

    The lock file is a hidden sibling of `path`. The operating system releases the lock if the process is killed.

    Args:
        path: The file or directory, which need not exist. Its parent directory is created.

    Yields:
        Nothing. The lock is held until the block exits.

    Raises:
        FileExistsError: Another thread or process holds the lock.
    """
    resolved = path.resolve()
    resolved.parent.mkdir(parents=True, exist_ok=True)
    lock_file = resolved.with_name(f".{resolved.name}.lock")
    try:
        lock = FileLock(lock_file, thread_local=False).acquire(blocking=False)
    except Timeout:
        raise FileExistsError(f"Another run is writing {path}; wait for it, or choose another output path.") from None
    with lock:
        try:
            yield
        finally:
            # Unlinking before the release is race-free: filelock rejects a lock on an unlinked inode.
            with suppress(OSError):
                lock_file.unlink()


@contextmanager
def create_staging_directory(parent: Path, prefix: str = "", keep_on_error: bool = False) -> Iterator[Path]:
    """Create a hidden `.partial` directory that is locked during the block and deleted after it.

    Unlike `tempfile.mkdtemp`, it follows the umask and inherits the ACL of `parent`, so files that are moved out of it
    have the same permissions as files that are written in place.

    Args:
        parent: The directory in which to create it. It is created if necessary.
        prefix: Identifies the output, for `remove_stale_staging_directories`.
        keep_on_error: Keep the directory if the block raises.

    Yields:
        The empty directory. The block may move or delete it.
    """
    directory = parent / f".{prefix}{uuid.uuid4().hex[:8]}.partial"
    with lock_path(directory):
        directory.mkdir()
        try:
            yield directory
        except BaseException:
            if not keep_on_error:
                shutil.rmtree(directory, ignore_errors=True)
            raise
        shutil.rmtree(directory, ignore_errors=True)


def remove_stale_staging_directories(parent: Path, prefix: str = "") -> None:
    """Delete the staging directories of killed or failed runs. Those of running ones are locked, and are kept.

    Args:
        parent: The directory that contains them.
        prefix: The `prefix` with which they were created.
    """
    name_pattern = re.compile(rf"\.{re.escape(prefix)}[a-z0-9_]{{8}}\.partial")
    for directory in parent.glob(".*.partial"):
        if name_pattern.fullmatch(directory.name) and not directory.is_symlink():
            with suppress(OSError), lock_path(directory):
                shutil.rmtree(directory)


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Write a file or directory at a temporary path, and rename it to `path` if the block succeeds.

    An existing file or directory is replaced, and what killed writers of `path` left behind is deleted.

    Args:
        path: The destination. Its parent directory is created.

    Yields:
        The temporary path, which does not exist yet.
    """
    prefix = f"{path.name[:40]}."  # Truncated to stay within the file system's limit on name length.
    with create_staging_directory(path.parent, prefix) as staging_directory:
        staged = staging_directory / path.name
        yield staged
        _replace(staged, path, backup=staging_directory / f"{path.name}.replaced")
    remove_stale_staging_directories(path.parent, prefix)


def _replace(source: Path, destination: Path, backup: Path) -> None:
    """Rename `source`. A directory cannot be renamed over, so it is moved to `backup` and restored on failure."""
    try:
        if source.is_dir() and destination.is_dir():
            destination.rename(backup)
        source.replace(destination)
    except BaseException:
        if backup.exists() and not destination.exists():
            backup.rename(destination)
        raise
