"""Confines a worker to its job with Landlock, the Linux kernel's sandbox that needs no privileges.

Model files can name other files in many ways, and the libraries that open those are partly native
code. So the kernel enforces the rule, whatever the library. See landlock(7).
"""

import ctypes
import os
import struct
import sys
from collections.abc import Iterable
from pathlib import Path

import pruner

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446  # The same on every architecture.
_GET_VERSION, _PATH_BENEATH, _PR_SET_NO_NEW_PRIVS = 1, 1, 38

_EXECUTE, _WRITE_FILE, _READ_FILE, _LIST_FOLDER, _TRUNCATE = 1, 1 << 1, 1 << 2, 1 << 3, 1 << 14
_RIGHTS_OF_A_FILE = _EXECUTE | _WRITE_FILE | _READ_FILE | _TRUNCATE
_BIND_AND_CONNECT_TCP = 0b11

_SYSTEM = (
    *("/bin", "/lib", "/lib64", "/nix/store", "/opt/cuda", "/proc", "/sbin", "/sys", "/usr"),
    *(f"/etc/{name}" for name in ("fonts", "ld.so.cache", "localtime", "mime.types", "os-release")),
)
_DEVICES = ("null", "zero", "random", "urandom", "shm", "nvidia*", "dxg")


def landlock_version() -> int:
    """Return the kernel's version of Landlock, or 0 if it has none that we can use."""
    version = _call("syscall", _CREATE_RULESET, None, 0, _GET_VERSION, check=False)
    return version if version >= 2 else 0  # Version 1 forbids moving a file to another folder.


def confine(readable: Iterable[Path], writable: Path) -> None:
    """Limit this thread, and the threads and processes that it starts, to the given paths.

    The installed software stays readable. From Linux 6.7, TCP connections are refused too.
    """
    if not (version := landlock_version()):
        return
    # Listing stays free, since imports list folders, and it shows nothing but names.
    all_rights = (2 * _TRUNCATE - 1 if version >= 3 else _TRUNCATE - 1) & ~_LIST_FOLDER
    handled = struct.pack("QQ", all_rights, _BIND_AND_CONNECT_TCP if version >= 4 else 0)
    ruleset = _call("syscall", _CREATE_RULESET, handled, len(handled), 0)
    for path in (*readable, *software_folders(), *map(Path, _SYSTEM)):
        _allow(ruleset, path, _READ_FILE | _EXECUTE)
    devices = (path for pattern in _DEVICES for path in Path("/dev").glob(pattern))
    for path in (writable, *devices, Path("/proc/self/task")):  # CUDA names its threads there.
        _allow(ruleset, path, all_rights)
    _call("prctl", _PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    _call("syscall", _RESTRICT_SELF, ruleset, 0)
    os.close(ruleset)


def software_folders() -> list[Path]:
    """Return the folders of Python, its packages and native libraries, wherever they are linked."""
    libraries = os.environ.get("LD_LIBRARY_PATH", "").split(os.pathsep)
    package = Path(pruner.__file__).parent
    folders = [sys.prefix, sys.base_prefix, *sys.path, *filter(None, libraries)]
    return [*map(Path, folders), package, package / "api", package / "ops"]


def _allow(ruleset: int, path: Path, rights: int) -> None:
    if os.path.exists(path):  # noqa: PTH110 - `Path.exists` raises if a parent is private.
        descriptor = os.open(path, os.O_PATH)
        rule = struct.pack(
            "=Qi", rights if path.is_dir() else rights & _RIGHTS_OF_A_FILE, descriptor
        )
        _call("syscall", _ADD_RULE, ruleset, _PATH_BENEATH, rule, 0)
        os.close(descriptor)


def _call(function: str, *arguments: int | bytes | None, check: bool = True) -> int:
    values = [ctypes.c_long(value) if isinstance(value, int) else value for value in arguments]
    result: int = getattr(ctypes.CDLL(None, use_errno=True), function)(*values)
    if check and result < 0:
        raise OSError(ctypes.get_errno(), f"Landlock: {os.strerror(ctypes.get_errno())}")
    return result
