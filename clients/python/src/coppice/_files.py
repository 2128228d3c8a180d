"""A sandbox's files."""

import asyncio
import io
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from coppice import _archive, _convert, _io, v1
from coppice._command import encoded
from coppice._rpc import CHUNK_BYTES, Retries, Rpc
from coppice.errors import FileNotFound, GuestError, TooLarge
from coppice.types import FileInfo

MOST_ENTRIES = 200_000


def _chunks(source: IO[bytes]) -> Iterator[bytes]:
    source.seek(0)
    return iter(lambda: source.read(CHUNK_BYTES), b"")


def _append(into: IO[bytes], data: bytes, max_bytes: int) -> None:
    if into.tell() + len(data) > max_bytes:
        raise TooLarge(f"the guest sent more than max_bytes, which is {max_bytes}")
    into.write(data)


class AsyncFiles:
    """Calls act as root. `user` owns what they make, and relative paths start at its home."""

    def __init__(self, rpc: Rpc, sandbox_id: str) -> None:
        self._rpc, self._id = rpc, sandbox_id

    @_io.public
    async def read(self, path: str, *, user: str = "", max_bytes: int = 256 << 20) -> bytes:
        request = v1.ReadFileRequest(sandbox_id=self._id, path=path, user=user)

        async def attempt(_: Retries) -> bytes:
            content = io.BytesIO()
            async with self._rpc.open(v1.Files.Read, request) as chunks:
                async for chunk in chunks:
                    _append(content, chunk.data, max_bytes)
            return content.getvalue()

        return await self._rpc.repeat(attempt, self._id)

    @_io.public
    async def write(
        self, path: str, data: bytes | str, *, mode: int | None = None, user: str = ""
    ) -> None:
        """Creates or replaces a file, all at once, and makes missing parents."""
        first = v1.WriteFileRequest(sandbox_id=self._id, path=path, user=user, mode=mode)
        content = io.BytesIO(encoded(data))

        def rest() -> Iterator[v1.WriteFileRequest]:
            yield from (v1.WriteFileRequest(data=chunk) for chunk in _chunks(content))
            yield v1.WriteFileRequest(finish=True)

        await self._rpc.repeat(lambda _: self._rpc.once(v1.Files.Write, first, rest()), self._id)

    @_io.public
    async def upload(
        self, local: str | os.PathLike[str], directory: str, *, user: str = ""
    ) -> None:
        """Copies a local directory's contents, or one file, into a directory of the guest."""
        with tempfile.TemporaryFile() as archive:
            await asyncio.to_thread(_archive.pack, Path(local), archive)
            await self._send_archive(directory, archive, user)

    @_io.public
    async def download(
        self,
        path: str,
        directory: str | os.PathLike[str],
        *,
        user: str = "",
        max_bytes: int = 1 << 30,
    ) -> list[str]:
        """Copies a guest directory's contents, or one file, into a local directory.

        Nothing lands outside that. Returns the names of links that were left out because they
        could lead outside.
        """
        with tempfile.TemporaryFile() as archive:
            await self._receive_archive(path, archive, user, max_bytes)
            archive.seek(0)
            return await asyncio.to_thread(_archive.unpack, archive, Path(directory), max_bytes)

    @_io.public
    async def write_archive(self, directory: str, tar: bytes, *, user: str = "") -> None:
        """Unpacks a tar, plain or gzipped, into a directory of the guest."""
        await self._send_archive(directory, io.BytesIO(tar), user)

    @_io.public
    async def read_archive(self, path: str, *, user: str = "", max_bytes: int = 256 << 20) -> bytes:
        """A tar that the guest made. Only `download` unpacks it safely."""
        archive = io.BytesIO()
        await self._receive_archive(path, archive, user, max_bytes)
        return archive.getvalue()

    @_io.public
    async def stat(self, path: str, *, user: str = "") -> FileInfo:
        return _convert.file_info(await self._rpc.call(v1.Files.Stat, self._at(path, user)))

    @_io.public
    async def exists(self, path: str, *, user: str = "") -> bool:
        try:
            await self.stat(path, user=user)
        except FileNotFound:
            return False
        return True

    @_io.public
    async def entries(self, path: str, *, depth: int = 1, user: str = "") -> list[FileInfo]:
        """Depth first, sorted by name."""
        request = v1.ListFilesRequest(sandbox_id=self._id, path=path, user=user, depth=depth)

        async def attempt(_: Retries) -> list[FileInfo]:
            found: list[FileInfo] = []
            size = 0
            async with self._rpc.open(v1.Files.List, request) as batches:
                async for batch in batches:
                    found += map(_convert.file_info, batch.entries)
                    size += batch.ByteSize()
                    if len(found) > MOST_ENTRIES or size > MOST_ENTRIES << 10:
                        raise TooLarge(f"{path} lists more than {MOST_ENTRIES} entries' worth")
            return found

        return await self._rpc.repeat(attempt, self._id)

    @_io.public
    async def make_directory(self, path: str, *, user: str = "") -> None:
        """Makes missing parents too. It is no error if the directory exists."""
        try:
            await self._rpc.call(v1.Files.MakeDirectory, self._at(path, user))
        except GuestError as error:
            if error.reason != "FILE_EXISTS":
                raise

    @_io.public
    async def remove(self, path: str, *, user: str = "") -> None:
        """Recursive. It is no error if the path is missing."""
        await self._rpc.call(v1.Files.Remove, self._at(path, user))

    def _at(self, path: str, user: str) -> v1.PathRequest:
        return v1.PathRequest(sandbox_id=self._id, path=path, user=user)

    async def _send_archive(self, directory: str, archive: IO[bytes], user: str) -> None:
        first = v1.WriteArchiveRequest(sandbox_id=self._id, path=directory, user=user)

        def rest() -> Iterator[v1.WriteArchiveRequest]:
            yield from (v1.WriteArchiveRequest(data=chunk) for chunk in _chunks(archive))
            yield v1.WriteArchiveRequest(finish=True)

        method = v1.Files.WriteArchive
        await self._rpc.repeat(lambda _: self._rpc.once(method, first, rest()), self._id)

    async def _receive_archive(self, path: str, into: IO[bytes], user: str, max_bytes: int) -> None:
        async def attempt(_: Retries) -> None:
            into.seek(0)
            into.truncate()
            async with self._rpc.open(v1.Files.ReadArchive, self._at(path, user)) as chunks:
                async for chunk in chunks:
                    _append(into, chunk.data, max_bytes)

        await self._rpc.repeat(attempt, self._id)
