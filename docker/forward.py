"""Pass each TCP connection on to one of a name's addresses: forward.py NAME PORT...

Only one container can publish a port of the host, so this does it for any number of replicas.
"""

import asyncio
import os
import random
import signal
import socket
import sys
from contextlib import closing, suppress
from functools import partial

CONNECT_SECONDS = 1
BUFFER_BYTES = 1 << 20


async def copy(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    with closing(writer), suppress(OSError):
        while data := await reader.read(BUFFER_BYTES):
            writer.write(data)
            await writer.drain()


async def forward(
    name: str, port: int, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
) -> None:
    with closing(writer), suppress(OSError):
        found = await asyncio.get_running_loop().getaddrinfo(name, port, type=socket.SOCK_STREAM)
        for *_, address in random.sample(found, len(found)):
            with suppress(OSError, asyncio.TimeoutError):
                connecting = asyncio.open_connection(address[0], port, limit=BUFFER_BYTES)
                replies, requests = await asyncio.wait_for(connecting, CONNECT_SECONDS)
                await asyncio.gather(copy(reader, requests), copy(replies, writer))
                return


async def main(name: str, *ports: str) -> None:
    # In order, it would wait for lookups of a name whose replicas have stopped.
    signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
    for port in map(int, ports):
        await asyncio.start_server(partial(forward, name, port), port=port, backlog=4096)
    await asyncio.Event().wait()


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
