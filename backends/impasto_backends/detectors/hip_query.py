"""A script: prints what a HIP library knows of each device, in hipInfo's form.

It runs in a process of its own, because a broken driver takes its caller down with it.
"""

import ctypes
import re
import sys

# The properties' layout differs between HIP versions; this is more than any of them needs.
_PROPERTIES_BYTES = 8192


def main(*libraries: str) -> None:
    """Load the libraries in order, and print the devices of the last, which is HIP itself."""
    *_, hip = (ctypes.CDLL(library) for library in libraries)
    count = ctypes.c_int()
    if hip.hipInit(0) or hip.hipGetDeviceCount(ctypes.byref(count)):
        sys.exit(1)
    get_properties = getattr(hip, "hipGetDevicePropertiesR0600", None) or hip.hipGetDeviceProperties
    for device in range(count.value):
        name = ctypes.create_string_buffer(256)
        memory = ctypes.c_size_t()
        properties = ctypes.create_string_buffer(_PROPERTIES_BYTES)
        hip.hipDeviceGetName(name, len(name), device)
        hip.hipDeviceTotalMem(ctypes.byref(memory), device)
        get_properties(properties, device)
        arch = re.search(rb"gfx[0-9a-f]+", properties.raw)
        print(f"device# {device}")
        print(f"Name: {name.value.decode('ascii', 'ignore')}")
        print(f"totalGlobalMem: {memory.value / 2**30:.4f} GB")
        print(f"gcnArchName: {arch[0].decode() if arch else ''}")
        address = ctypes.create_string_buffer(64)
        if hasattr(hip, "hipDeviceGetPCIBusId"):
            hip.hipDeviceGetPCIBusId(address, len(address), device)
        print(f"pciAddress: {address.value.decode('ascii', 'ignore')}")


if __name__ == "__main__":
    main(*sys.argv[1:])
