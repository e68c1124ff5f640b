"""edgespec.app: a small macOS bundle that starts this very installation."""

import os
import plistlib
import shlex
import struct
import sys
from pathlib import Path

from PySide6.QtCore import QBuffer
from PySide6.QtGui import QImageWriter

import edgespec

from .finder import BUNDLE_VARIABLE, PRIVATE_FOLDERS
from .ui.icons import logo

_IDENTIFIER = "org.edgespec.app"
_CHAT_TYPE = "org.edgespec.chat"
_ICON_SIZES = {b"ic11": 32, b"ic12": 64, b"ic07": 128, b"ic08": 256, b"ic09": 512, b"ic10": 1024}
# An app started from Finder gets none of the shell's variables.
_KEPT_VARIABLES = ("EDGESPEC_HOME", "HF_HOME", "HF_HUB_CACHE", "PYTHONPATH")
_ALERT = ("on run argv", 'display alert "edgespec cannot start" message (item 1 of argv)', "end run")


def write_bundle(folder: Path) -> Path:
    """Write the bundle into a folder, over an earlier one."""
    bundle = folder / "edgespec.app"
    files = {"Info.plist": _info(), "MacOS/edgespec": _launcher(), "Resources/edgespec.icns": _icon()}
    try:
        for name, contents in files.items():
            path = bundle / "Contents" / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(contents)
        (bundle / "Contents/MacOS/edgespec").chmod(0o755)
        bundle.touch()  # so that Finder reads it again
    except OSError as error:
        raise edgespec.EdgespecError(f"Cannot write {bundle}: {error.strerror}. Check that folder.") from error
    return bundle


def _launcher() -> bytes:
    exports = [f"export {name}={shlex.quote(os.environ[name])}" for name in _KEPT_VARIABLES if name in os.environ]
    python = f"{shlex.quote(sys.executable)} -P"
    remedy = (
        f"It could not run {sys.executable}. {PRIVATE_FOLDERS} "
        "Or put edgespec in another folder, and from there run `edgespec app --install` again."
    )
    alert = shlex.join(["osascript", *(word for line in _ALERT for word in ("-e", line)), remedy])
    lines = [
        "#!/bin/sh",
        *exports,
        f"if ! {python} -c 'import edgespec, edgespec_app'; then",  # Finder would show nothing of that failure
        f"  {alert}",
        "  exit 1",
        "fi",
        f'export {BUNDLE_VARIABLE}="$0"',  # or the main bundle, which names the app and takes its files, is Python's
        f'exec {python} -m edgespec_app "$@"',
    ]
    return os.fsencode("\n".join(lines) + "\n")


def _info() -> bytes:
    chat = {"CFBundleTypeName": "edgespec chat", "CFBundleTypeRole": "Viewer", "CFBundleTypeIconFile": "edgespec"}
    return plistlib.dumps(
        {
            "CFBundleName": "edgespec",
            "CFBundleIdentifier": _IDENTIFIER,
            "CFBundleInfoDictionaryVersion": "6.0",
            "CFBundleExecutable": "edgespec",
            "CFBundleIconFile": "edgespec",
            "CFBundlePackageType": "APPL",
            "CFBundleVersion": edgespec.__version__,
            "CFBundleShortVersionString": edgespec.__version__,
            "LSMinimumSystemVersion": "14.4",
            "LSArchitecturePriority": ["arm64"],  # a script has no architecture, and could be started under Rosetta
            "NSHighResolutionCapable": True,
            "CFBundleDocumentTypes": [chat | {"LSHandlerRank": "Owner", "LSItemContentTypes": [_CHAT_TYPE]}],
            "UTExportedTypeDeclarations": [
                {
                    "UTTypeIdentifier": _CHAT_TYPE,
                    "UTTypeDescription": "edgespec chat",
                    "UTTypeConformsTo": ["public.data", "public.content"],
                    "UTTypeTagSpecification": {"public.filename-extension": ["edgespec"]},
                }
            ],
        }
    )


def _icon() -> bytes:
    entries = b""
    for kind, pixels in _ICON_SIZES.items():
        png = QBuffer()
        QImageWriter(png, b"png").write(logo(pixels))
        entries += _tagged(kind, bytes(png.data().data()))
    return _tagged(b"icns", entries)


def _tagged(kind: bytes, contents: bytes) -> bytes:
    return kind + struct.pack(">I", len(contents) + 8) + contents
