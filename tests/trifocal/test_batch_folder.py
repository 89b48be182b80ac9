"""What `trifocal batch` finds in a folder, and what it says of the rest."""

import os
from pathlib import Path

import pytest

from trifocal.cli.batch_job.entries import read_entries


@pytest.fixture
def root(tmp_path):
    for name in "photos/a.png", "photos/real/b.png", "elsewhere/c.png", "elsewhere/deeper/d.png", "outside.png":
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    return tmp_path / "photos"


def listing(root):
    warnings = []
    return {entry.id: entry.error for entry in read_entries(root, warnings.append)}, "\n".join(warnings)


def test_linked_folders_and_files_are_followed(root):
    (root / "linked").symlink_to("../elsewhere")
    (root / "e.png").symlink_to("../outside.png")
    entries, warnings = listing(root)
    assert list(entries) == ["a.png", "e.png", "linked/c.png", "linked/deeper/d.png", "real/b.png"]
    assert not any(entries.values())
    assert not warnings


def test_a_folder_is_read_once_and_keeps_the_ids_of_its_own_path(root):
    links = {"alias": "real", "real/back": "..", "real/itself": ".", "up": "..", "linked": "../elsewhere"}
    for name, target in links.items():
        (root / name).symlink_to(target)
    (root / "linked/home").symlink_to(root)
    entries, warnings = listing(root)
    assert list(entries) == ["a.png", "linked/c.png", "linked/deeper/d.png", "real/b.png"]
    for name in "alias", "real/back", "real/itself", "up", "linked/home":
        assert f"Left out {root / name}, which" in warnings


def test_what_may_hold_images_but_cannot_be_read_is_an_error(root, monkeypatch):
    def iterdir(folder, usual=Path.iterdir):  # as permissions do not stop root
        if folder.name == "real":
            raise PermissionError(13, "Permission denied")
        return usual(folder)

    monkeypatch.setattr(Path, "iterdir", iterdir)
    (root / "unmounted").symlink_to("../nowhere")
    (root / "gone.jpg").symlink_to("../nowhere")
    (root / "loop").symlink_to("loop")
    os.mkfifo(root / "pipe.png")
    entries, _ = listing(root)
    causes = {"real": "denied", "unmounted": "No such", "gone.jpg": "No such", "loop": "links", "pipe.png": "regular"}
    assert entries.keys() == {"a.png", *causes}
    for name, cause in causes.items():
        assert cause in entries[name]


def test_other_files_are_counted(root):
    for name in "a.jxl", "real/b.JXL", "IMG_0001", ".thumbnail.png":
        (root / name).touch()
    (root / "notes.txt").symlink_to("../nowhere")
    entries, warnings = listing(root)
    assert list(entries) == ["a.png", "real/b.png"]
    assert "2 .jxl, 1 hidden, 1 without a suffix" in warnings
    assert "notes.txt, which cannot be read" in warnings
