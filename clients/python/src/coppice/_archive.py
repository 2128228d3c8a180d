"""Packs tars, and unpacks those of a hostile guest.

Every path is opened a step at a time from the destination's descriptor, and no link is followed.
"""

import errno
import os
import shutil
import stat
import tarfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from coppice.errors import BadArchive, TooLarge

# What an entry counts as, besides its content, so that empty ones are limited too.
ENTRY_BYTES = 4096
DEEPEST = 256
LONGEST_HEADER = 64 << 10
_EXTENSIONS = {
    tarfile.GNUTYPE_LONGLINK,
    tarfile.GNUTYPE_LONGNAME,
    tarfile.SOLARIS_XHDTYPE,
    tarfile.XGLTYPE,
    tarfile.XHDTYPE,
}
_DIRECTORY = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
# What an archive's own entries can cause. A full disk, say, is not the guest's doing.
_ITS_FAULT = {
    errno.EEXIST,
    errno.EINVAL,
    errno.EISDIR,
    errno.ELOOP,
    errno.EMLINK,
    errno.ENAMETOOLONG,
    errno.ENOENT,
    errno.ENOTDIR,
    errno.EOVERFLOW,
}


class _Header(tarfile.TarInfo):
    """`tarfile` reads a long name or extended header into memory, whatever size it claims."""

    def _proc_member(self, tar: tarfile.TarFile) -> object:
        if self.type in _EXTENSIONS and self.size > LONGEST_HEADER:
            raise BadArchive(f"the archive has a header of over {LONGEST_HEADER} bytes")
        return super()._proc_member(tar)  # type: ignore[misc]


def pack(source: Path, into: IO[bytes]) -> None:
    """A directory's contents, or one file under its name."""
    entries = sorted(source.iterdir()) if source.is_dir() else [source]
    with tarfile.open(fileobj=into, mode="w", format=tarfile.GNU_FORMAT) as tar:
        for entry in entries:
            tar.add(entry.resolve(strict=True) if entry is source else entry, entry.name)


def unpack(archive: IO[bytes], destination: Path, max_bytes: int) -> list[str]:
    """Returns the names of what it left out: links that could lead outside, and special files."""
    destination.mkdir(parents=True, exist_ok=True)
    root, left_out = os.open(destination, os.O_RDONLY | os.O_DIRECTORY), []
    try:
        with tarfile.open(fileobj=archive, mode="r:", tarinfo=_Header) as tar:
            for entry in tar:
                parts = _parts(entry.name)
                # A sparse file is larger than its share of the archive.
                max_bytes -= max(entry.size, 0) + ENTRY_BYTES
                if max_bytes < 0:
                    raise TooLarge("the archive unpacks to more than max_bytes")
                if parts:
                    with _parent(root, parts) as (parent, made):
                        max_bytes -= made * ENTRY_BYTES
                        if not _place(tar, entry, root, parent, parts):
                            left_out.append(entry.name)
    except OSError as error:
        if error.errno not in _ITS_FAULT:
            raise
        raise BadArchive(f"an entry of the archive cannot be made: {error}") from None
    except (tarfile.TarError, ValueError, OverflowError, MemoryError, RecursionError) as error:
        raise BadArchive(f"the archive is broken: {error!r:.200}") from None
    finally:
        os.close(root)
    return left_out


def _parts(name: str) -> list[str]:
    parts = [part for part in name.split("/") if part not in ("", ".")]
    if name.startswith("/") or ".." in parts or len(parts) > DEEPEST:
        raise BadArchive(f"the archive's entry {name[:200]!r} leads outside, or too deep")
    return parts


@contextmanager
def _parent(root: int, parts: list[str], make: bool = True) -> Iterator[tuple[int, int]]:
    """The directory that holds `parts`, and how many directories had to be made."""
    current, made = os.dup(root), 0
    try:
        for part in parts[:-1]:
            if make:
                with suppress(FileExistsError):
                    os.mkdir(part, dir_fd=current)
                    made += 1
            outer, current = current, os.open(part, _DIRECTORY, dir_fd=current)
            os.close(outer)
        yield current, made
    finally:
        os.close(current)


def _stays_inside(target: str, depth: int) -> bool:
    # Leading `..`s climb through real directories. A later one could follow a link first.
    steps = [step for step in target.split("/") if step not in ("", ".")]
    climbs = steps.count("..")
    return not target.startswith("/") and climbs <= depth and ".." not in steps[climbs:]


def _place(
    tar: tarfile.TarFile, entry: tarfile.TarInfo, root: int, parent: int, parts: list[str]
) -> bool:
    # No set-id bits, and nobody else may write.
    name, mode = parts[-1], entry.mode & 0o755
    if entry.isdir():
        with suppress(FileExistsError):
            os.mkdir(name, mode | 0o700, dir_fd=parent)
        return True
    if entry.issym() and not _stays_inside(entry.linkname, len(parts) - 1):
        return False
    if not (entry.isreg() or entry.issym() or entry.islnk()):
        return False

    # Never written in place: what is there may be a link to a file outside.
    with suppress(FileNotFoundError):
        if stat.S_ISDIR(os.lstat(name, dir_fd=parent).st_mode):
            raise BadArchive(f"the archive's entry {entry.name[:200]!r} would replace a directory")
        os.unlink(name, dir_fd=parent)
    if entry.issym():
        os.symlink(entry.linkname, name, dir_fd=parent)
    elif entry.islnk():
        return _link(root, _parts(entry.linkname), parent, name)
    else:
        flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
        content = tar.extractfile(entry)
        assert content
        with open(os.open(name, flags, mode | 0o400, dir_fd=parent), "wb") as file:
            shutil.copyfileobj(content, file)
            file.flush()
            os.utime(file.fileno(), (entry.mtime, entry.mtime))
    return True


def _link(root: int, source: list[str], parent: int, name: str) -> bool:
    # At another depth a symbolic link means something else, so only files are linked.
    if not source:
        return False
    try:
        with _parent(root, source, make=False) as (directory, _):
            if not stat.S_ISREG(os.lstat(source[-1], dir_fd=directory).st_mode):
                return False
            os.link(source[-1], name, src_dir_fd=directory, dst_dir_fd=parent)
    except FileNotFoundError:
        return False
    return True
