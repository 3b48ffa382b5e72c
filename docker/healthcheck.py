"""Exit with 0 if the server in this container answers and reaches its store, with TLS or not."""

import os
import ssl
import sys
from http.client import HTTPConnection, HTTPException, HTTPSConnection


def readiness(connection: HTTPConnection) -> int:
    connection.request("GET", "/readyz")
    return connection.getresponse().status


def main() -> None:
    address = f"127.0.0.1:{os.environ.get('FEEDLINE_HTTP_PORT') or 7471}"
    # The certificate names the server as others reach it, and nothing secret is sent here.
    trusting = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    trusting.check_hostname, trusting.verify_mode = False, ssl.CERT_NONE
    try:
        status = readiness(HTTPConnection(address, timeout=4))
    except (OSError, HTTPException):
        try:
            status = readiness(HTTPSConnection(address, timeout=4, context=trusting))
        except (OSError, HTTPException) as error:
            sys.exit(f"No answer at {address}: {error}")
    if status != 200:
        sys.exit(f"The server does not reach its store: /readyz answers {status}.")


if __name__ == "__main__":
    main()
