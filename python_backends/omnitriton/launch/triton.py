"""Finds a tritonserver: the machine's own, or else the real binary that NVIDIA's PyTriton wheel holds."""

import hashlib
import importlib.metadata
import importlib.util
import os
import shutil
import sys
import sysconfig
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from omnitriton.protocol.errors import SetupError

CONTAINER_BIN = "/opt/tritonserver/bin"
PYTHON = "{}.{}".format(*sys.version_info)
DELEGATED = "_OMNITRITON_DELEGATED"  # set when we start another `tritonserver`, which may be a shim that leads back


class Command(NamedTuple):
    arguments: list[str]
    environment: dict[str, str]


def command(arguments: list[str]) -> Command:
    # The Python backend ignores PYTHONPATH, and takes its packages from the first python3 on PATH.
    environment = os.environ | {"PATH": os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()])}
    if system := _system_server():
        return Command([str(system), *arguments], environment | {DELEGATED: "1"})
    return _bundled(arguments, environment)


def main() -> None:
    """The `tritonserver` command."""
    try:
        arguments, environment = command(sys.argv[1:])
    except SetupError as error:
        sys.exit(f"tritonserver: {error}")
    os.execve(arguments[0], arguments, environment)


def _system_server() -> Path | None:
    for folder in () if DELEGATED in os.environ else [*os.get_exec_path(), CONTAINER_BIN]:
        if found := shutil.which("tritonserver", path=folder):
            with Path(found).open("rb") as file:
                if __name__.encode() not in file.read(4096):
                    return Path(found)
    return None


def _bundled(arguments: list[str], environment: dict[str, str]) -> Command:
    spec = importlib.util.find_spec("pytriton")
    if not spec or not spec.origin:
        raise SetupError("this machine has no tritonserver: install omnitriton's `triton` extra, which brings one")
    if not (numpy := importlib.metadata.version("numpy")).startswith("1."):
        raise SetupError(f"the bundled Triton cannot use NumPy {numpy}: pip install 'numpy<2', on Python 3.10 to 3.12")
    root = Path(spec.origin).parent / "tritonserver"
    python_libraries = Path(sysconfig.get_config_var("LIBDIR"))
    if not (python_libraries / f"libpython{PYTHON}.so.1.0").exists():
        raise SetupError(f"Triton needs libpython{PYTHON}.so.1.0 in {python_libraries}: install libpython{PYTHON}")
    libraries = [root.parents[1] / "nvidia_pytriton.libs", python_libraries, environment.get("LD_LIBRARY_PATH")]
    if not any(argument.startswith("--backend-directory") for argument in arguments):
        arguments = [f"--backend-directory={_backend_directory(root)}", *arguments]
    environment["LD_LIBRARY_PATH"] = os.pathsep.join(str(folder) for folder in libraries if folder)
    return Command([str(root / "bin/tritonserver"), *arguments], environment)


def _backend_directory(root: Path) -> Path:
    """The wheel keeps one stub for each Python apart from the backend, and Triton wants them side by side."""
    stub = root / "python_backend_stubs" / PYTHON / "triton_python_backend_stub"
    if not stub.exists():
        raise SetupError(f"the bundled Triton has no backend for Python {PYTHON}")
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "omnitriton"
    backends = cache / f"backends-{hashlib.sha256(stub.read_bytes()).hexdigest()[:16]}"
    if not backends.exists():
        cache.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cache) as scratch:
            python = shutil.copytree(root / "backends/python", Path(scratch, "backends/python"))
            Path(shutil.copy(stub, python)).chmod(0o755)
            with suppress(OSError):  # another server got there first
                python.parent.rename(backends)
    return backends
