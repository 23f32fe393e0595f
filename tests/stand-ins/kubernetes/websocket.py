"""The server's side of a WebSocket whose messages each start with the number of a channel."""

import base64
import hashlib
import struct

BINARY, CLOSE, PING, PONG = 2, 8, 9, 10


def accept_key(key):
    digest = hashlib.sha1(f"{key}258EAFA5-E914-47DA-95CA-C5AB0DC85B11".encode()).digest()
    return base64.b64encode(digest).decode()


def unmask(data, mask):
    result = bytearray(data)
    for at, key in enumerate(mask):
        result[at::4] = result[at::4].translate(bytes(byte ^ key for byte in range(256)))
    return bytes(result)


class Socket:
    def __init__(self, reader, writer):
        self.reader, self.writer = reader, writer

    async def frame(self, kind, data):
        if len(data) < 126:
            head = struct.pack(">BB", 0x80 | kind, len(data))
        else:
            head = struct.pack(">BBQ", 0x80 | kind, 127, len(data))
        if self.writer.is_closing():
            raise ConnectionResetError
        self.writer.write(head + data)
        await self.writer.drain()

    async def send(self, channel, data):
        await self.frame(BINARY, bytes([channel]) + data)

    async def messages(self):
        """Yields each channel and its data."""
        while True:
            first, second = await self.reader.readexactly(2)
            size = second & 127
            if size >= 126:
                size = int.from_bytes(await self.reader.readexactly(2 if size == 126 else 8), "big")
            mask = await self.reader.readexactly(4)
            data = unmask(await self.reader.readexactly(size), mask)
            if first & 15 == CLOSE:
                return
            if first & 15 == PING:
                await self.frame(PONG, data)
            elif data:
                yield data[0], data[1:]
