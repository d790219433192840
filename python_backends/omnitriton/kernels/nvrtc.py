"""Compiles and launches a kernel in CUDA C++, with the compiler and the bindings that a CUDA build of torch brings."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from omnitriton.protocol.lazy import lazy

driver = lazy("cuda.bindings.driver")
nvrtc = lazy("cuda.bindings.nvrtc")


def checked(returned: tuple[Any, ...]) -> Any:
    status, *values = returned
    if status:
        raise RuntimeError(f"CUDA: {status.name}")
    return values[0] if values else None


def compile_cubin(source: Path, architecture: str, constants: Mapping[str, object]) -> bytes:
    program = checked(nvrtc.nvrtcCreateProgram(source.read_bytes(), source.name.encode(), 0, [], []))
    options = [f"-arch={architecture}", "-std=c++17", *(f"-D{name}={value}" for name, value in constants.items())]
    try:
        [failed] = nvrtc.nvrtcCompileProgram(program, len(options), [option.encode() for option in options])
        if failed:
            log = b" " * checked(nvrtc.nvrtcGetProgramLogSize(program))
            nvrtc.nvrtcGetProgramLog(program, log)
            raise RuntimeError(log.decode())
        cubin = b" " * checked(nvrtc.nvrtcGetCUBINSize(program))
        checked(nvrtc.nvrtcGetCUBIN(program, cubin))
        return cubin
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def shares_processors(device: torch.device) -> bool:
    """With other processes, under MPS."""
    return bool(
        checked(driver.cuDeviceGetAttribute(driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_MPS_ENABLED, device.index))
    )


class Kernel:
    """Owns a module on the calling thread's device. Its one parameter is a struct of 64-bit fields.

    It may start before the kernel ahead of it has ended, as after `launch.launch`.
    """

    def __init__(self, cubin: bytes, name: str, blocks: int, threads: int, shared_bytes: int) -> None:
        module = checked(driver.cuModuleLoadData(cubin))
        self._function = checked(driver.cuModuleGetFunction(module, name.encode()))
        limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        checked(driver.cuFuncSetAttribute(self._function, limit, shared_bytes))
        overlap = driver.CUlaunchAttribute()
        overlap.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        overlap.value.programmaticStreamSerializationAllowed = 1
        config = driver.CUlaunchConfig()
        config.gridDimX = blocks
        config.blockDimX = threads
        config.gridDimY = config.gridDimZ = config.blockDimY = config.blockDimZ = 1
        config.sharedMemBytes = shared_bytes
        config.attrs = [overlap]
        config.numAttrs = 1
        self._config = config

    def __call__(self, fields: Sequence[torch.Tensor | int]) -> None:
        struct = np.array([each if isinstance(each, int) else each.data_ptr() for each in fields], np.uint64)
        parameters = np.array([struct.ctypes.data], np.uint64)
        self._config.hStream = driver.CUstream(torch.cuda.current_stream().cuda_stream)
        checked(driver.cuLaunchKernelEx(self._config, self._function, parameters.ctypes.data, 0))
