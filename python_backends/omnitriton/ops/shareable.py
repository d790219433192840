"""Memory of a device that several processes can map. A file descriptor stands for it, and it lasts while any has it."""

import mmap
import os
from types import SimpleNamespace

import torch
from torch import Tensor

from omnitriton.kernels.nvrtc import checked, driver

GRANULE = 2 << 20  # bytes: a GPU maps whole ones


def allocate(place: torch.device, size: int) -> int:
    """A descriptor, which may be sent to another process."""
    if place.type != "cuda":
        descriptor = os.memfd_create("omnitriton-weights")
        os.ftruncate(descriptor, size)
        return descriptor
    torch.cuda.synchronize(place)  # which makes the driver's context
    properties = driver.CUmemAllocationProp()
    properties.type = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    properties.location = _location(place)
    properties.requestedHandleTypes = _by_descriptor()
    handle = checked(driver.cuMemCreate(_rounded(size), properties, 0))
    descriptor = checked(driver.cuMemExportToShareableHandle(handle, _by_descriptor(), 0))
    checked(driver.cuMemRelease(handle))
    return int(descriptor)


def mapped(descriptor: int, place: torch.device, size: int) -> Tensor:
    """Its bytes. On a GPU they stay mapped until the process ends, and torch's allocator does not count them."""
    if place.type != "cuda":
        return torch.frombuffer(mmap.mmap(descriptor, size), dtype=torch.uint8)
    torch.cuda.synchronize(place)
    handle = checked(driver.cuMemImportFromShareableHandle(descriptor, _by_descriptor()))
    address = checked(driver.cuMemAddressReserve(_rounded(size), GRANULE, 0, 0))
    checked(driver.cuMemMap(address, _rounded(size), 0, handle, 0))
    access = driver.CUmemAccessDesc()
    access.location = _location(place)
    access.flags = driver.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
    checked(driver.cuMemSetAccess(address, _rounded(size), [access], 1))
    interface = {"shape": (size,), "typestr": "|u1", "data": (int(address), False), "version": 3}
    return torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device=place)


def _rounded(size: int) -> int:
    return size + -size % GRANULE


def _by_descriptor() -> object:
    return driver.CUmemAllocationHandleType.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR


def _location(place: torch.device) -> object:
    location = driver.CUmemLocation()
    location.type = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
    location.id = place.index
    return location
