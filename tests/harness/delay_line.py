"""Holds back each frame between two tap devices: delay_line.py TAP TAP MILLISECONDS

It stands in for netem, which not every kernel has. The taps pass on TCP's segments of 64 KiB
whole, so that a loop in Python keeps up with 1 Gbit/s on a small part of a core.
"""

import collections
import contextlib
import fcntl
import os
import select
import struct
import sys
import time

# From linux/if_tun.h.
TUNSETIFF, TUNSETOFFLOAD = 0x400454CA, 0x400454D0
IFF_TAP, IFF_NO_PI, IFF_VNET_HDR = 0x2, 0x1000, 0x4000
TUN_F_CSUM, TUN_F_TSO4 = 0x1, 0x2


def open_tap(name):
    tap = os.open("/dev/net/tun", os.O_RDWR | os.O_NONBLOCK)
    request = struct.pack("16sH22x", name.encode(), IFF_TAP | IFF_NO_PI | IFF_VNET_HDR)
    fcntl.ioctl(tap, TUNSETIFF, request)
    fcntl.ioctl(tap, TUNSETOFFLOAD, TUN_F_CSUM | TUN_F_TSO4)
    return tap


def main():
    near, far, delay = open_tap(sys.argv[1]), open_tap(sys.argv[2]), float(sys.argv[3]) / 1000
    other, frames = {near: far, far: near}, collections.deque()
    os.nice(-10)  # a wire does not wait for a core
    print("ready", flush=True)
    while True:
        patience = max(frames[0][0] - time.monotonic(), 0) if frames else None
        for tap in select.select(list(other), [], [], patience)[0]:
            with contextlib.suppress(BlockingIOError):
                while True:
                    frames.append((time.monotonic() + delay, other[tap], os.read(tap, 1 << 17)))
        while frames and frames[0][0] <= time.monotonic():
            os.write(*frames.popleft()[1:])


main()
