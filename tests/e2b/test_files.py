"""`/files` at its edges."""

import gzip
import hashlib
import io
import random

import pytest
from e2b import InvalidArgumentException, NotEnoughSpaceException
from support import MIB, envd, flat_memory, sh

RAW = {"Content-Type": "application/octet-stream"}


class Noise(io.RawIOBase):
    """Numbered blocks of noise, made as they are read, and their digest."""

    def __init__(self, size):
        self.left, self.digest = size, hashlib.md5()
        self.block = random.Random(1).randbytes(MIB)

    def readable(self):
        return True

    def readinto(self, buffer):
        size = min(len(buffer), self.left, MIB)
        buffer[:size] = (self.left.to_bytes(8) + self.block[:size])[:size]
        self.digest.update(buffer[:size])
        self.left -= size
        return size


@pytest.mark.timeout(1800)
def test_a_gibibyte_goes_in_and_out_intact_with_flat_memory(create):
    sandbox, sent, received = create(), Noise(1024 * MIB), hashlib.md5()
    with flat_memory():
        sandbox.files.write("big", sent, request_timeout=0)
        for chunk in sandbox.files.read("big", format="stream", request_timeout=0):
            received.update(chunk)
    assert sandbox.files.get_info("big").size == 1024 * MIB
    assert received.digest() == sent.digest.digest()


def test_a_small_gzipped_form_of_a_large_file_keeps_memory_flat(sandbox):
    head = b'--b\r\nContent-Disposition: form-data; name="file"; filename="/tmp/zeros"\r\n\r\n'
    form = gzip.compress(head) + gzip.compress(bytes(MIB)) * 128 + gzip.compress(b"\r\n--b--")
    headers = {"Content-Type": "multipart/form-data; boundary=b", "Content-Encoding": "gzip"}
    with flat_memory():
        envd(sandbox, "POST", "/files", headers=headers, content=form).raise_for_status()
    assert sh(sandbox, "stat -c %s /tmp/zeros; rm /tmp/zeros") == f"{128 * MIB}\n"


def test_a_broken_upload_leaves_the_old_file(sandbox, directory):
    path = f"{directory}/a"
    sandbox.files.write(path, "old")
    cut = gzip.compress(random.Random(1).randbytes(2 * MIB))[:-100]
    headers = RAW | {"Content-Encoding": "gzip"}
    response = envd(sandbox, "POST", "/files", params={"path": path}, headers=headers, content=cut)
    assert response.status_code == 400
    assert sandbox.files.read(path) == "old"


def test_a_full_disk_or_a_directory_in_the_way_is_reported_mid_upload(sandbox, directory):
    with pytest.raises(InvalidArgumentException):
        sandbox.files.write(directory, bytes(20 * MIB))
    mount = f"mount(b'none', b'{directory}', b'tmpfs', 0, b'size=1m')"
    sh(sandbox, f'python3 -c "import ctypes; exit(ctypes.CDLL(None).{mount})"', user="root")
    with pytest.raises(NotEnoughSpaceException):
        sandbox.files.write(f"{directory}/a", bytes(20 * MIB))


@pytest.mark.parametrize(
    ("wanted", "status", "content_range", "body"),
    [
        ("bytes=2-4", 206, "bytes 2-4/10", b"234"),
        ("bytes=7-", 206, "bytes 7-9/10", b"789"),
        ("bytes=-2", 206, "bytes 8-9/10", b"89"),
        ("bytes=8-99", 206, "bytes 8-9/10", b"89"),
        ("bytes=0-1,4-5", 200, None, b"0123456789"),
        ("bytes=10-", 416, "bytes */10", None),
    ],
)
def test_ranges_are_honoured(sandbox, wanted, status, content_range, body):
    sandbox.files.write("digits", "0123456789")
    response = envd(sandbox, "GET", "/files?path=digits", headers={"Range": wanted})
    assert (response.status_code, response.headers.get("content-range")) == (status, content_range)
    assert body in (None, response.content)


def test_files_that_misstate_their_size_are_read_whole(sandbox):
    for path in ["/proc/sys/kernel/random/boot_id", "/sys/class/net/lo/mtu"]:
        assert sandbox.files.read(path) == sh(sandbox, f"cat {path}")


def test_an_encoding_that_is_not_served_is_refused_by_name(sandbox):
    for path, headers, name in [
        ("/files?path=a", RAW | {"Content-Encoding": "br"}, "br"),
        ("/files?path=a", {"Content-Type": "text/plain"}, "text/plain"),
        ("/process.Process/List", {"Content-Type": "application/proto"}, "application/proto"),
    ]:
        response = envd(sandbox, "POST", path, headers=headers, content=b"x")
        assert response.is_client_error
        assert name in response.json()["message"]
