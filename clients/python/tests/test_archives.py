"""A guest with root can send any tar at all."""

import io
import os
import random
import tarfile
from contextlib import suppress
from tarfile import CHRTYPE, DIRTYPE, LNKTYPE, REGTYPE, SYMTYPE

import pytest

import coppice
from coppice._archive import unpack


def tar(*entries):
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w") as writer:
        for kind, name, target in entries:
            entry = tarfile.TarInfo(name)
            entry.type, entry.linkname, entry.mode = kind, target, 0o6777
            entry.size = 4 if kind == REGTYPE else 0
            writer.addfile(entry, io.BytesIO(b"evil"))
    archive.seek(0)
    return archive


def test_no_archive_touches_anything_outside_or_leaves_a_link_that_leads_there(tmp_path):
    generator = random.Random(8)
    secret = tmp_path / "secret"
    secret.write_text("safe")
    names = ["a", "b", "a/b", "a/b/c", "b/a", "a/secret", "."]
    targets = [
        *names,
        "..",
        "../..",
        "a/..",
        "a/b/../..",
        "../secret",
        "a/b/../secret",
        str(secret),
    ]
    links = 0
    for number in range(400):
        destination = tmp_path / str(number)
        kinds = generator.choices([REGTYPE, DIRTYPE, SYMTYPE, LNKTYPE], [1, 1, 3, 1], k=5)
        entries = [(kind, generator.choice(names), generator.choice(targets)) for kind in kinds]
        with suppress(coppice.BadArchive):
            unpack(tar(*entries), destination, 1 << 20)
        for directory, directories, files in os.walk(destination):
            for path in (os.path.join(directory, name) for name in directories + files):
                links += os.path.islink(path)
                assert f"{os.path.realpath(path)}/".startswith(f"{destination}/"), entries
        assert len(os.listdir(tmp_path)) == number + 2, entries
    assert links > 100
    assert (secret.read_text(), secret.stat().st_nlink) == ("safe", 1)


def test_links_already_in_the_destination_are_not_written_through(tmp_path):
    inside, secret = tmp_path / "inside", tmp_path / "secret"
    inside.mkdir()
    secret.write_text("safe")
    (inside / "up").symlink_to(tmp_path)
    (inside / "soft").symlink_to(secret)
    os.link(secret, inside / "hard")
    entries = [(REGTYPE, "soft", ""), (REGTYPE, "hard", ""), (CHRTYPE, "device", "")]
    assert unpack(tar(*entries, (LNKTYPE, "twin", "soft")), inside, 1 << 20) == ["device"]
    assert (inside / "twin").read_text() == "evil"
    assert (inside / "hard").stat().st_mode & 0o7022 == 0
    for name in ("up/secret", "../secret", str(secret), "a/" * 300):
        with pytest.raises(coppice.BadArchive):
            unpack(tar((REGTYPE, name + "x", "")), inside, 1 << 20)
    assert (secret.read_text(), len(os.listdir(tmp_path))) == ("safe", 2)


def test_broken_and_oversized_archives_are_refused(tmp_path):
    for broken in (b"no tar" * 100, tar((REGTYPE, "a", "")).read(514)):
        with pytest.raises(coppice.BadArchive):
            unpack(io.BytesIO(broken), tmp_path, 1 << 20)
    with pytest.raises(coppice.TooLarge):
        unpack(tar(*((DIRTYPE, str(n), "") for n in range(300))), tmp_path, 1 << 20)


def test_an_endless_name_is_refused_unread(tmp_path):
    header = tarfile.TarInfo("name")
    header.type, header.size = tarfile.GNUTYPE_LONGNAME, 1 << 30
    with pytest.raises(coppice.BadArchive, match="header of over"):
        unpack(io.BytesIO(header.tobuf()), tmp_path, 1 << 40)
