"""Whether this computer's GPU is only emulated. This module is imported only in the child process.

onnxruntime does not say which adapter its WebGPU backend took. On Linux it takes one of Vulkan's
devices, so if all of those run on the CPU, then so does the backend.

The structures follow `vulkan_core.h` of Vulkan 1.0, in github.com/KhronosGroup/Vulkan-Headers.
"""

from __future__ import annotations

import ctypes
import sys
from ctypes import byref, c_char, c_uint32, c_uint64, c_void_p

_LOADER = "libvulkan.so.1"
_SUCCESS = 0
_INSTANCE_CREATE_INFO = 1
_DEVICE_TYPE_CPU = 4


def software_adapter() -> str | None:
    """Return the name of Vulkan's first device if all its devices are emulated, or else None."""
    devices = _devices() if sys.platform == "linux" else []
    if devices and all(device.type == _DEVICE_TYPE_CPU for device in devices):
        return str(devices[0].name.decode(errors="backslashreplace"))
    return None


def _devices() -> list[_DeviceProperties]:
    """Return the properties of each device. The list is empty if Vulkan cannot list them."""
    try:
        loader = ctypes.CDLL(_LOADER)
    except OSError:
        return []
    instance, count = c_void_p(), c_uint32()
    request = _InstanceCreateInfo(type=_INSTANCE_CREATE_INFO)
    if loader.vkCreateInstance(byref(request), None, byref(instance)) != _SUCCESS:
        return []
    try:
        loader.vkEnumeratePhysicalDevices(instance, byref(count), None)
        handles = (c_void_p * count.value)()
        if loader.vkEnumeratePhysicalDevices(instance, byref(count), handles) != _SUCCESS:
            return []
        devices = [_DeviceProperties() for _ in range(count.value)]
        for handle, device in zip(handles, devices, strict=False):
            loader.vkGetPhysicalDeviceProperties(c_void_p(handle), byref(device))
        return devices
    finally:
        loader.vkDestroyInstance(instance, None)


class _InstanceCreateInfo(ctypes.Structure):
    """A `VkInstanceCreateInfo`, which takes 64 bytes. All its other fields may be zero."""

    _fields_ = (("type", c_uint32), ("others", c_uint64 * 7))


class _DeviceProperties(ctypes.Structure):
    """A `VkPhysicalDeviceProperties`, with room for the fields after the name."""

    _fields_ = (
        ("api_version", c_uint32),
        ("driver_version", c_uint32),
        ("vendor_id", c_uint32),
        ("device_id", c_uint32),
        ("type", c_uint32),
        ("name", c_char * 256),
        ("others", c_uint64 * 128),
    )
