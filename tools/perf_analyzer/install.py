"""Puts NVIDIA's perf_analyzer beside this Python, from the last tritonclient wheel whose copy runs on glibc 2.35."""

import shlex
import subprocess
import sys
import sysconfig
import tempfile
import zipfile
from pathlib import Path

LIBRARIES = {"libb64.so.0d": "libb64-*", "libcudart.so.12": "libcudart-*"}  # the PyTriton wheel has them, renamed


def main() -> None:
    home = Path(sys.prefix, "perf_analyzer")
    wheel_libraries = Path(sysconfig.get_path("purelib"), "nvidia_pytriton.libs")
    home.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        download = ["download", "--quiet", "--no-deps", "--dest", scratch, "tritonclient==2.51.0"]
        subprocess.run([sys.executable, "-m", "pip", *download], check=True)
        with zipfile.ZipFile(next(Path(scratch).glob("*.whl"))) as wheel:
            member = next(name for name in wheel.namelist() if name.endswith("/bin/perf_analyzer"))
            (binary := home / "perf_analyzer").write_bytes(wheel.read(member))
    for name, pattern in LIBRARIES.items():
        (home / name).unlink(missing_ok=True)
        (home / name).symlink_to(next(wheel_libraries.glob(pattern)))
    script = Path(sys.executable).with_name("perf_analyzer")
    script.write_text(f'#!/bin/sh\nLD_LIBRARY_PATH={shlex.quote(str(home))} exec {shlex.quote(str(binary))} "$@"\n')
    for program in (binary, script):
        program.chmod(0o755)


if __name__ == "__main__":
    main()
