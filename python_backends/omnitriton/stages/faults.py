"""Errors after which a stage's process can serve nobody, wherever they are caught. Its health reports the first."""

import logging
import re

logger = logging.getLogger(__name__)

# CUDA fails every later call of the process after one of these. Running out of memory is not among them.
STICKY_CUDA_ERROR = re.compile(
    r"(CUDA error|CUDA driver error|Triton Error \[CUDA\]): (an illegal (memory access|instruction)|device-side assert"
    r"|unspecified launch failure|misaligned address|uncorrectable (ECC|NVLink)|the launch timed out"
    r"|hardware stack error|invalid program counter|operation not supported on global/shared address space)"
)

_fault: str | None = None  # a stage is a process, so it is that stage's


def fault() -> str | None:
    return _fault


def record(cause: str, error: BaseException) -> None:
    global _fault
    if not _fault:
        logger.error(cause, exc_info=error)
        _fault = f"{cause}: {type(error).__name__}: {error}"


def record_if_sticky(error: Exception) -> None:
    """By how its text starts, since a probe would disturb a graph's capture, and a caller's words may come later."""
    if isinstance(error, RuntimeError) and STICKY_CUDA_ERROR.match(str(error)):
        record("its GPU cannot be used again", error)
