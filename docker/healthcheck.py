"""Exit with 0 if the server in this container answers and reaches its store.

The image also runs Dask and other commands. A container without a server has nothing to check.
"""

import argparse
import os
import ssl
import sys
from contextlib import suppress
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from pathlib import Path

TIMEOUT = 8


def server_arguments() -> list[str] | None:
    """Return what follows `feedline serve` in a process's command."""
    for file in Path("/proc").glob("[0-9]*/cmdline"):
        with suppress(OSError, ValueError):
            words = os.fsdecode(file.read_bytes()).split("\0")
            if "feedline" in words[(verb := words.index("serve", 1)) - 1]:
                return words[verb + 1 :]
    return None


def connect(arguments: list[str]) -> HTTPConnection:
    port = os.environ.get("FEEDLINE_HTTP_PORT", "")
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    # Kubernetes sets the variable to a URL if it has a Service of that name.
    parser.add_argument("--http-port", type=int, default=port if port.isdigit() else 7471)
    parser.add_argument("--tls-cert", default=os.environ.get("FEEDLINE_TLS_CERT"))
    given, _ = parser.parse_known_args(arguments)
    if not given.tls_cert:
        return HTTPConnection("127.0.0.1", given.http_port, timeout=TIMEOUT)
    # The certificate names the server as others reach it, and nothing secret is sent here.
    trusting = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    trusting.check_hostname, trusting.verify_mode = False, ssl.CERT_NONE
    return HTTPSConnection("127.0.0.1", given.http_port, timeout=TIMEOUT, context=trusting)


def main() -> None:
    if (arguments := server_arguments()) is None:
        return
    connection = connect(arguments)
    try:
        connection.request("GET", "/readyz")
        status = connection.getresponse().status
    except (OSError, HTTPException) as error:
        sys.exit(f"No answer on port {connection.port}: {error}")
    if status != 200:
        sys.exit(f"The server does not reach its store: /readyz answers {status}.")


if __name__ == "__main__":
    main()
