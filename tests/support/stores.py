"""An S3 server and a web server on loopback, which note each request and can be made to fail."""

import json
import logging
import os
import threading
from collections import defaultdict
from contextlib import contextmanager
from hashlib import sha256
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

KEY_ID, SECRET = "AKIAFEEDLINETESTKEY", "feedline-test-secret"


def lines(name, count):
    """A JSONL file of the records {"id": "<name>-0"}, {"id": "<name>-1"}, ..."""
    return "".join(json.dumps({"id": f"{name}-{n}"}) + "\n" for n in range(count)).encode()


@contextmanager
def _serving(server):
    thread = threading.Thread(target=server.serve_forever, args=(0.01,))
    thread.start()
    try:
        yield f"http://127.0.0.1:{server.server_port}"
    finally:
        server.shutdown()
        server.server_close()
        thread.join()


class Bucket:
    """The bucket s3://corpus on moto's server. The next requests meet its `faults`: a status, or
    "cut" for a body that lacks its end.
    """

    def __init__(self):
        from moto.core import DEFAULT_ACCOUNT_ID
        from moto.s3.models import s3_backends
        from moto.server import create_backend_app

        self._app, self._backend = create_backend_app("s3"), s3_backends[DEFAULT_ACCOUNT_ID]["aws"]
        self._backend.create_bucket("corpus", "us-east-1")
        self.requests, self.faults, self.env = [], [], {}

    @contextmanager
    def serve(self):
        from werkzeug.serving import make_server

        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        with _serving(make_server("127.0.0.1", 0, self._answer, threaded=True)) as url:
            self.env = {
                "AWS_ENDPOINT_URL": url,
                "AWS_ENDPOINT_URL_S3": url,
                "AWS_ACCESS_KEY_ID": KEY_ID,
                "AWS_SECRET_ACCESS_KEY": SECRET,
                "AWS_DEFAULT_REGION": "us-east-1",
                "AWS_CONFIG_FILE": os.devnull,
                "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            }
            yield self
        self._backend.reset()

    def put(self, key, content):
        self._backend.put_object("corpus", key, content)

    def remove(self, key):
        self._backend.delete_object("corpus", key)

    def downloads(self, prefix):
        return [path for verb, path in self.requests if verb == "GET" and f"/{prefix}" in path]

    def _answer(self, environ, start):
        self.requests.append((environ["REQUEST_METHOD"], environ["PATH_INFO"]))
        if not self.faults:
            return self._app(environ, start)
        if (fault := self.faults.pop(0)) == "cut":
            return [b"".join(self._app(environ, start))[:-1]]
        start(f"{fault} Fault", [])
        return [f"<Error><Code>Fault</Code><Message>For {KEY_ID}</Message></Error>".encode()]


class Site:
    """Serves `files` by path. The next GETs of a path meet its `faults`: a status, "cut" for half
    the body, "unsized" for that without a Content-Length, or "reset" for no answer.
    """

    def __init__(self):
        self.files, self.redirects, self.faults = {}, {}, defaultdict(list)
        self.requests, self.url = [], None

    @contextmanager
    def serve(self):
        server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        server.site = self
        server.socket.listen(64)
        with _serving(server) as self.url:
            yield self

    def downloads(self, prefix):
        return [path for verb, path in self.requests if verb == "GET" and f"/{prefix}" in path]


class _Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self._answer(None)

    def do_GET(self):
        faults = self.server.site.faults[self.path[1:]]
        self._answer(faults.pop(0) if faults else None)

    def _answer(self, fault):
        site, name = self.server.site, self.path[1:].partition("?")[0]
        site.requests.append((self.command, self.path))
        if name in site.redirects:
            self._begin(302, {"Location": site.redirects[name]})
        elif isinstance(fault, int):
            self._begin(fault, {"Retry-After": 7 if fault == 503 else 0})
        elif (body := site.files.get(name)) is None:
            self._begin(404, {})
        elif fault != "reset":
            size = {} if fault == "unsized" else {"Content-Length": len(body)}
            self._begin(200, {"ETag": f'"{sha256(body).hexdigest()}"'} | size)
            if self.command == "GET":
                self.wfile.write(body[: len(body) // 2] if fault else body)

    def _begin(self, status, headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, str(value))
        self.end_headers()

    def log_message(self, *_):
        pass
