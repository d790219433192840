"""Child processes that never outlive their parent."""

import ctypes
import os
import sys

PR_SET_PDEATHSIG = 1


def tied(command: list[str], signal: int) -> list[str]:
    """The command, made to get the signal when the thread that starts it ends.

    It goes by way of this file, because code that runs between fork and exec is unsafe beside gRPC and CUDA. SIGPIPE
    stays ignored, so the child still ends in order when the reader of its output has gone.
    """
    return [sys.executable, "-I", "-S", __file__, str(os.getpid()), str(int(signal)), *command]


if __name__ == "__main__":
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, int(sys.argv[2]))
    if os.getppid() == int(sys.argv[1]):
        os.execv(sys.argv[3], sys.argv[3:])
