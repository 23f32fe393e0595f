"""Passes Ethernet frames between two interfaces, each after a delay.

Each line of input sets the delay of one way, in seconds.
"""

import select
import socket
import sys
import time
from collections import deque

ETH_P_ALL = 3
SOL_PACKET = 263
PACKET_VNET_HDR = 15
SO_RCVBUFFORCE = 33


def open_interface(name: str) -> socket.socket:
    port = socket.socket(socket.AF_PACKET, socket.SOCK_RAW, socket.htons(ETH_P_ALL))
    # This header says which checksums the kernel has not filled in yet.
    port.setsockopt(SOL_PACKET, PACKET_VNET_HDR, 1)
    port.setsockopt(socket.SOL_SOCKET, SO_RCVBUFFORCE, 32 << 20)
    port.bind((name, ETH_P_ALL))
    return port


def main() -> None:
    near, far = map(open_interface, sys.argv[1:])
    waiting: deque[tuple[float, socket.socket, bytes]] = deque()
    delay = 0.0
    while True:
        pause = max(0.0, waiting[0][0] - time.monotonic()) if waiting else None
        ready = select.select([near.fileno(), far.fileno(), 0], [], [], pause)[0]
        if 0 in ready:
            delay = float(input())
            print(flush=True)
        for source, target in (near, far), (far, near):
            if source.fileno() in ready:
                frame, address = source.recvfrom(1 << 17)
                if address[2] != socket.PACKET_OUTGOING:
                    waiting.append((time.monotonic() + delay, target, frame))
        while waiting and waiting[0][0] <= time.monotonic():
            _, target, frame = waiting.popleft()
            target.send(frame)


main()
