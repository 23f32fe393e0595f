"""A server for SPDY/3.1, as far as Kubernetes uses it. Like the kubelet, it has no flow control."""

import functools
import mmap
import struct
import zlib

SYN_STREAM, SYN_REPLY, RST_STREAM, PING, GOAWAY = 1, 2, 3, 6, 7
FIN = 1


@functools.cache
def dictionary(program):
    """Headers are compressed with the protocol's fixed dictionary, which every client has in it."""
    with open(program, "rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as binary:
        start = binary.find(b"\0\0\0\x07options\0\0\0\x04head")
        return binary[start : start + 1423]


class Stream:
    def __init__(self, session, number, headers):
        self.session, self.number, self.headers = session, number, headers

    async def send(self, data, flags=0):
        await self.session.write(struct.pack(">II", self.number, flags << 24 | len(data)) + data)

    async def close(self):
        await self.send(b"", FIN)


class Session:
    def __init__(self, reader, writer, program):
        self.reader, self.writer, self.streams = reader, writer, {}
        self.inflate = zlib.decompressobj(zdict=dictionary(program))
        self.deflate = zlib.compressobj(zdict=dictionary(program))

    async def write(self, frame):
        if self.writer.is_closing():
            raise ConnectionResetError
        self.writer.write(frame)
        await self.writer.drain()

    async def control(self, kind, payload):
        await self.write(struct.pack(">HHI", 0x8003, kind, len(payload)) + payload)

    async def accept(self, payload):
        block, words = self.inflate.decompress(payload[10:])[4:], []
        while block:
            end = 4 + int.from_bytes(block[:4], "big")
            words.append(block[4:end].decode())
            block = block[end:]
        no_headers = self.deflate.compress(bytes(4)) + self.deflate.flush(zlib.Z_SYNC_FLUSH)
        await self.control(SYN_REPLY, payload[:4] + no_headers)
        number, headers = (
            int.from_bytes(payload[:4], "big"),
            zip(words[::2], words[1::2], strict=True),
        )
        self.streams[number] = Stream(self, number, dict(headers))
        return self.streams[number]

    async def events(self):
        """Yields a stream with None as it opens, with each piece of data, then with b""."""
        while True:
            first, second = struct.unpack(">II", await self.reader.readexactly(8))
            payload = await self.reader.readexactly(second & 0xFFFFFF)
            kind = first & 0xFFFF if first >> 31 else None
            if kind is None and first in self.streams:
                if payload:
                    yield self.streams[first], payload
                if second >> 24 & FIN:
                    yield self.streams[first], b""
            elif kind == SYN_STREAM:
                yield await self.accept(payload), None
            elif kind == RST_STREAM:
                yield self.streams[int.from_bytes(payload[:4], "big")], b""
            elif kind == PING:
                await self.control(PING, payload)
            elif kind == GOAWAY:
                return
