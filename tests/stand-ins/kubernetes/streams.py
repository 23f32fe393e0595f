"""The kubelet's endpoints for exec, port-forward and logs, to which the real API server connects.

As with containerd, a command whose connection is lost gets the end of its input, and runs on.
"""

import asyncio
import contextlib
import fcntl
import functools
import json
import os
import ssl
import struct
import subprocess
import termios
import threading
import urllib.parse

import spdy
import websocket
from server import ADDRESS

PORT = 10250
CHANNELS = ["stdin", "stdout", "stderr", "error", "resize"]
LOST = (OSError, asyncio.IncompleteReadError)


async def pump(reader, send):
    """Goes on reading once the client has gone."""
    with contextlib.suppress(OSError):
        while data := await reader.read(32768):
            with contextlib.suppress(OSError):
                await send(data)


async def pipes(descriptor):
    loop, reader = asyncio.get_running_loop(), asyncio.StreamReader()
    protocol = asyncio.StreamReaderProtocol(reader)
    await loop.connect_read_pipe(lambda: protocol, os.fdopen(descriptor, "rb", 0))
    return reader


class Command:
    async def start(self, pod, query):
        words, self.terminal = [*pod.enter, *query["command"]], None
        options = {"env": pod.variables, "cwd": pod.variables["HOME"], "start_new_session": True}
        streams = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        if "tty" in query:
            self.terminal, own = os.openpty()
            streams = dict.fromkeys(streams, own)
            options["preexec_fn"] = lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0)
        self.process = await asyncio.create_subprocess_exec(*words, **options, **streams)
        if self.terminal:
            os.close(own)
        elif "input" not in query:
            self.process.stdin.close()
        return self

    async def take(self, channel, data):
        if channel == "resize" and data:
            size = json.loads(data.splitlines()[-1])
            packed = struct.pack("HHHH", size["Height"], size["Width"], 0, 0)
            fcntl.ioctl(self.terminal, termios.TIOCSWINSZ, packed)
        elif channel == "stdin" and self.terminal:
            os.write(self.terminal, data)
        elif channel == "stdin" and not data:
            self.process.stdin.close()
        elif channel == "stdin" and not self.process.stdin.is_closing():
            self.process.stdin.write(data)
            with contextlib.suppress(OSError):
                await self.process.stdin.drain()

    async def finish(self, send):
        outputs = {"stdout": self.process.stdout, "stderr": self.process.stderr}
        if self.terminal:
            outputs = {"stdout": await pipes(os.dup(self.terminal))}
        await asyncio.gather(
            *(pump(one, functools.partial(send, name)) for name, one in outputs.items())
        )
        code, status = await self.process.wait(), {"status": "Success"}
        if code:
            cause = {"reason": "ExitCode", "message": str(code if code > 0 else 128 - code)}
            status = {
                "status": "Failure",
                "reason": "NonZeroExitCode",
                "details": {"causes": [cause]},
            }
        with contextlib.suppress(OSError):
            await send("error", json.dumps(status).encode())


async def run_command(pod, query, received, send):
    command = await Command().start(pod, query)

    async def feed():
        with contextlib.suppress(*LOST):
            async for channel, data in received:
                await command.take(channel, data)
        await command.take("stdin", b"")

    feeding = asyncio.create_task(feed())
    await command.finish(send)
    return feeding


async def exec_over_spdy(session, pod, query):
    count = 1 + sum(key in query for key in ("input", "output", "error", "tty"))
    events, streams, early = session.events(), {}, []
    while len(streams) < count:
        stream, data = await anext(events)
        streams[stream.headers["streamtype"]] = stream
        early += [] if data is None else [(stream, data)]

    async def received():
        for stream, data in early:
            yield stream.headers["streamtype"], data
        async for stream, data in events:
            yield stream.headers["streamtype"], data

    async def send(channel, data):
        if channel in streams:
            await streams[channel].send(data)

    feeding = await run_command(pod, query, received(), send)
    for stream in streams.values():
        await stream.close()
    await feeding


async def exec_over_websocket(socket, pod, query):
    await socket.send(1, b"")
    received = ((CHANNELS[channel], data) async for channel, data in socket.messages() if data)
    feeding = await run_command(
        pod, query, received, lambda name, data: socket.send(CHANNELS.index(name), data)
    )
    await socket.frame(websocket.CLOSE, b"")
    await feeding


async def dial(pod, port, fail):
    """Ray listens on the pod's own address here, which stands for the pod's localhost."""
    try:
        return await asyncio.open_connection(pod.ip, port)
    except OSError:
        await fail(f"error forwarding port {port} to pod: connect: connection refused".encode())
        return None, None


async def forward_over_websocket(socket, pod, query):
    port = int(query["port"][0])
    for channel in (0, 1):
        await socket.send(channel, struct.pack("<H", port))
    reader, writer = await dial(pod, port, functools.partial(socket.send, 1))
    if not reader:
        return await socket.frame(websocket.CLOSE, b"")

    async def answer():
        await pump(reader, functools.partial(socket.send, 0))
        with contextlib.suppress(OSError):
            await socket.frame(websocket.CLOSE, b"")

    answering = asyncio.create_task(answer())
    with contextlib.closing(writer):
        async for _, data in socket.messages():
            writer.write(data)
            await writer.drain()
    await answering


async def forward_over_spdy(session, pod, _):
    errors, writers, tasks = {}, {}, []

    async def answer(reader, stream, error):
        if reader:
            await pump(reader, stream.send)
        with contextlib.suppress(OSError):
            await stream.close()
            await error.close()

    async for stream, data in session.events():
        request = stream.headers["requestid"]
        if stream.headers["streamtype"] == "error":
            errors[request] = stream
        elif data is None:
            reader, writers[request] = await dial(pod, stream.headers["port"], errors[request].send)
            tasks.append(asyncio.create_task(answer(reader, stream, errors[request])))
        elif writers[request] and data:
            writers[request].write(data)
            await writers[request].drain()
        elif writers[request]:
            writers[request].close()


class Streams:
    def __init__(self, kubelet, directory, kubectl):
        self.kubelet, self.kubectl, self.open = kubelet, kubectl, set()
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        tls.load_cert_chain(directory / "server.crt", directory / "server.key")
        self.loop = asyncio.new_event_loop()
        self.loop.run_until_complete(asyncio.start_server(self.serve, ADDRESS, PORT, ssl=tls))
        threading.Thread(target=self.loop.run_forever, daemon=True).start()

    def drop_all(self):
        for writer in [*self.open]:
            self.loop.call_soon_threadsafe(writer.transport.abort)

    async def serve(self, reader, writer):
        self.open.add(writer)
        with contextlib.suppress(*LOST), contextlib.closing(writer):
            first, *lines = (await reader.readuntil(b"\r\n\r\n")).decode().strip().split("\r\n")
            headers = {
                name.lower(): value for name, value in (line.split(": ", 1) for line in lines)
            }
            await self.answer(urllib.parse.urlsplit(first.split()[1]), headers, reader, writer)
        self.open.discard(writer)

    async def answer(self, url, headers, reader, writer):
        def reply(status, body=b"", **fields):
            head = "".join(
                f"{name.replace('_', '-')}: {value}\r\n" for name, value in fields.items()
            )
            writer.write(f"HTTP/1.1 {status}\r\n{head}\r\n".encode() + body)

        _, action, namespace, name, *container = url.path.split("/")
        query = urllib.parse.parse_qs(url.query, keep_blank_values=True)
        pod = self.kubelet.running.get((namespace, name))
        if action == "containerLogs":
            log = pod.log(container[0], query.get("previous") == ["true"]) if pod else b""
            lines = log.splitlines(keepends=True)[-int(query.get("tailLines", [0])[0]) :]
            limit = int(query.get("limitBytes", [len(log)])[0])
            return reply("200 OK", b"".join(lines)[:limit], Connection="close")
        if not pod:
            return reply("404 Not Found", b"pod does not exist", Connection="close")
        if headers["upgrade"] == "websocket":
            assert "v4.channel.k8s.io" in headers["sec-websocket-protocol"]
            chosen = {"Sec_WebSocket_Protocol": "v4.channel.k8s.io", "Upgrade": "websocket"}
            chosen["Sec_WebSocket_Accept"] = websocket.accept_key(headers["sec-websocket-key"])
            connection = websocket.Socket(reader, writer)
            handler = exec_over_websocket if action == "exec" else forward_over_websocket
        else:
            protocol = "v4.channel.k8s.io" if action == "exec" else "portforward.k8s.io"
            chosen = {"X_Stream_Protocol_Version": protocol, "Upgrade": "SPDY/3.1"}
            connection = spdy.Session(reader, writer, self.kubectl)
            handler = exec_over_spdy if action == "exec" else forward_over_spdy
        self.kubelet.log.append(f"{action} over {headers['upgrade']}")
        reply("101 Switching Protocols", Connection="Upgrade", **chosen)
        await handler(connection, pod, query)
