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

from .ui.icons import logo

_IDENTIFIER = "org.edgespec.app"
_CHAT_TYPE = "org.edgespec.chat"
_ICON_SIZES = {b"ic11": 32, b"ic12": 64, b"ic07": 128, b"ic08": 256, b"ic09": 512, b"ic10": 1024}
_KEPT_VARIABLES = ("EDGESPEC_HOME", "HF_HOME", "HF_HUB_CACHE")  # an app started from Finder gets none of the shell's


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
    lines = [
        "#!/bin/sh",
        'export CFProcessPath="$0"',  # or the main bundle, which names the app and takes its files, would be Python's
        *exports,
        f'exec {shlex.quote(sys.executable)} -P -m edgespec_app "$@"',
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
