import plistlib
import struct
import subprocess
import sys

import pytest
from PySide6.QtGui import QImage

import edgespec
from app.bundle import write_bundle
from app.main import install


def test_the_bundle_names_its_launcher_icon_and_document_type(tmp_path):
    write_bundle(tmp_path)
    contents = write_bundle(tmp_path) / "Contents"
    info = plistlib.loads((contents / "Info.plist").read_bytes())
    assert (contents / "MacOS" / info["CFBundleExecutable"]).is_file()
    (declared,), (opened,) = info["UTExportedTypeDeclarations"], info["CFBundleDocumentTypes"]
    assert declared["UTTypeTagSpecification"]["public.filename-extension"] == ["edgespec"]
    assert opened["LSItemContentTypes"] == [declared["UTTypeIdentifier"]]

    icon = (contents / "Resources" / f"{info['CFBundleIconFile']}.icns").read_bytes()
    assert struct.unpack_from(">4sI", icon) == (b"icns", len(icon))
    offset, widths = 8, {}
    while offset < len(icon):
        kind, length = struct.unpack_from(">4sI", icon, offset)
        widths[kind] = QImage.fromData(icon[offset + 8 : offset + length]).width()
        offset += length
    assert widths.items() >= {b"ic07": 128, b"ic09": 512, b"ic10": 1024}.items()


def test_the_launcher_starts_this_python_with_the_shells_folders(tmp_path, monkeypatch):
    python = tmp_path / "it's a $python"
    python.write_text('#!/bin/sh\necho "$CFProcessPath|$HF_HOME|$*"\n')
    python.chmod(0o755)
    monkeypatch.setattr(sys, "executable", str(python))
    monkeypatch.setenv("HF_HOME", "/Volumes/My Disk")
    launcher = write_bundle(tmp_path) / "Contents/MacOS/edgespec"
    printed = subprocess.check_output([launcher], env={}, text=True)
    assert printed.splitlines()[-1] == f"{launcher}|/Volumes/My Disk|-P -m edgespec_app"


def test_a_launcher_that_cannot_read_its_installation_says_how_to_allow_that(tmp_path, monkeypatch):
    python = tmp_path / "Documents" / 'it\'s a "$python"'
    (tmp_path / "osascript").write_text('#!/bin/sh\nfor word; do echo "$word"; done\n')
    (tmp_path / "osascript").chmod(0o755)
    monkeypatch.setattr(sys, "executable", str(python))
    launcher = write_bundle(tmp_path) / "Contents/MacOS/edgespec"
    done = subprocess.run([launcher], env={"PATH": tmp_path}, capture_output=True, text=True)
    *script, message = done.stdout.splitlines()
    assert done.returncode == 1 and any(line.startswith("display alert") for line in script)
    assert str(python) in message and "start the app from Terminal" in message


def test_installing_needs_a_mac(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr(sys, "platform", "linux")
    with pytest.raises(edgespec.InputError, match="macOS"):
        install()
    monkeypatch.setattr(sys, "platform", "darwin")
    assert install() == tmp_path / "Applications/edgespec.app"
