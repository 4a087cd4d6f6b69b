"""The program that starts a job's workers, which a cluster copies to its nodes.

It is a shell script. The job's `working_dir` and `py_modules` follow it as a zip file.
"""

import contextlib
import ctypes
import fcntl
import fnmatch
import os
import shutil
import tempfile
import time
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

_LIMIT_BYTES = 500 << 20
_KEPT_SECONDS = 7 * 24 * 3600
_LEFT_OUT = (".git", ".venv", "venv", "__pycache__")
# Its argument is the driver's Python, which a node may have elsewhere.
_SCRIPT = b"""#!/bin/sh
python=$1
[ -x "$python" ] || python=python3
exec "$python" -u -m stayput._worker "$0"
"""


def local_path(item: Any) -> Path:
    """The folder or the file that a path or a module stands for."""
    if "://" in str(item):
        raise NotImplementedError(f"runtime_env takes local paths, not {item!r}")
    if hasattr(item, "__spec__"):
        item = next(iter(getattr(item, "__path__", ())), None) or item.__file__
    path = Path(item).expanduser().resolve()
    if not path.exists():
        raise ValueError(f"runtime_env names {str(path)!r}, which does not exist")
    if not path.is_dir() and path.suffix != ".py":
        raise NotImplementedError(
            f"runtime_env takes folders and .py files, not {path}"
        )
    return path


def _files(root: Path, excludes: list[str]) -> Iterator[Path]:
    patterns = [pattern.strip("/") for pattern in (*_LEFT_OUT, *excludes)]

    def is_wanted(path: Path) -> bool:
        names = path.name, str(path.relative_to(root))
        return not any(fnmatch.filter(names, pattern) for pattern in patterns)

    if root.is_file():
        yield root
    for folder, folders, names in os.walk(root):
        folders[:] = sorted(name for name in folders if is_wanted(Path(folder, name)))
        paths = (Path(folder, name) for name in sorted(names))
        yield from (path for path in paths if is_wanted(path) and path.is_file())


@contextlib.contextmanager
def memory_file() -> Iterator[Path]:
    """It leaves nothing behind, and no mount can forbid running it."""
    # conda's builds of Python lack os.memfd_create.
    libc, close_on_exec = ctypes.CDLL(None, use_errno=True), 1
    if (descriptor := libc.memfd_create(b"stayput-worker", close_on_exec)) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    try:
        yield Path("/proc/self").resolve() / "fd" / str(descriptor)
    finally:
        os.close(descriptor)


def write_launcher(path: Path, roots: dict[str, Path], excludes: list[str]) -> None:
    """`roots` has the folders and the files to carry, by their names in the zip."""
    path.write_bytes(_SCRIPT)
    files = {
        Path(name, file.relative_to(root)): file
        for name, root in roots.items()
        for file in _files(root, excludes)
    }
    if sum(file.stat().st_size for file in files.values()) > _LIMIT_BYTES:
        raise ValueError(
            f"working_dir and py_modules take over {_LIMIT_BYTES >> 20} MiB; "
            "name the large files in runtime_env's 'excludes'"
        )
    if roots:
        with zipfile.ZipFile(path, "a", strict_timestamps=False) as archive:
            for name, file in files.items():
                archive.write(file, name)


def unpack(launcher: Path) -> Path:
    """Unpacks a node's copy, which is named by its hash, unless that has been done."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    parent = cache / "stayput" / "job-files-v1"
    folder = parent / launcher.name
    if not folder.is_dir():
        parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        for old in parent.iterdir():
            if old.stat().st_mtime < time.time() - _KEPT_SECONDS and not _is_used(old):
                shutil.rmtree(old, ignore_errors=True)
        with tempfile.TemporaryDirectory(dir=parent) as scratch:
            whole = Path(scratch, "whole")
            (whole / "working_dir").mkdir(parents=True)
            with zipfile.ZipFile(launcher) as archive:
                for entry in archive.infolist():
                    file = Path(archive.extract(entry, whole))
                    file.chmod(entry.external_attr >> 16 & 0o777)
            try:
                whole.rename(folder)
            except OSError:
                # Another worker may have been first.
                if not folder.is_dir():
                    raise
    folder.touch()
    # The lock lasts as long as this process.
    fcntl.flock(os.open(folder, os.O_RDONLY), fcntl.LOCK_SH)
    return folder


def _is_used(folder: Path) -> bool:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    finally:
        os.close(descriptor)
    return False
