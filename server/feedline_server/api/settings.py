"""How a server is set up."""

import ssl
from collections.abc import Sequence
from dataclasses import dataclass, field
from ipaddress import ip_address
from pathlib import Path

import grpc

from feedline_server.api import folders
from feedline_server.data import DEFAULT_LIMIT, Cache, PathResolver
from feedline_server.errors import Invalid
from feedline_server.jobs.state.registry import Registry
from feedline_server.limits import DEFAULT_MAX_READERS


@dataclass(frozen=True, kw_only=True)
class Settings:
    """See `feedline serve --help`."""

    host: str = "127.0.0.1"
    grpc_port: int = 7470
    http_port: int = 7471
    store: str = ".feedline/state.db"
    cache: Path = Path(".feedline/cache")
    cache_size: int | str = DEFAULT_LIMIT
    data_roots: tuple[Path | str, ...] = field(default_factory=lambda: (Path.cwd(),))
    dask: str | None = None
    allow_import: Sequence[str] = ()
    no_prepare: bool = False
    fresh: bool = False
    max_readers: int = DEFAULT_MAX_READERS
    token: str | None = field(default=None, repr=False)
    reader_token: str | None = field(default=None, repr=False)
    tls_cert: Path | None = None
    tls_key: Path | None = None
    allow_host: Sequence[str] = ()
    insecure: bool = False
    published_on: str | None = None
    in_process_below: int = 0
    """Bytes under which data is prepared without a worker process, and its protection."""
    rest_on_demand: bool = False
    """Whether to leave the half second that FastAPI takes to load to the first request."""

    def check_access(self, listening_on: str) -> None:
        """Refuse to be open to the network for want of a token."""
        if self.token or self.reader_token or _is_loopback(listening_on):
            return
        risk = "anyone on the network could read the data and change the jobs"
        if self.published_on and not _is_loopback(self.published_on):
            raise Invalid(
                f"The ports are published on {self.published_on} (BIND in Compose, or "
                f"--published-on), where {risk}. Set FEEDLINE_TOKEN or FEEDLINE_TOKEN_FILE, "
                "or set BIND to 127.0.0.1."
            )
        if not (self.published_on or self.insecure):
            raise Invalid(
                f"On {self.host}, {risk}. Set FEEDLINE_TOKEN, listen on 127.0.0.1, or pass "
                "--insecure if the network is trusted."
            )

    def check_folders(self) -> None:
        """Refuse folders that this process's user cannot use."""
        for root in self.data_roots:
            if "://" not in str(root):
                folders.check_data_root(Path(root))
        folders.check_cache(Path(self.cache), no_prepare=self.no_prepare)
        if "://" not in self.store:
            folders.check_sqlite(Path(self.store).expanduser())

    def open_registry(self) -> Registry:
        """Open the store and the cache."""
        resolver = PathResolver.within(self.data_roots, self.allow_import)
        return Registry(self.store, Cache(self.cache), resolver)

    def credentials(self) -> grpc.ServerCredentials | None:
        """Return any certificate and its key, provided that they belong together."""
        if self.tls_cert is None and self.tls_key is None:
            return None
        if self.tls_cert is None or self.tls_key is None:
            raise Invalid("TLS needs both --tls-cert and --tls-key.")
        try:
            ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(self.tls_cert, self.tls_key, "")
            pair = Path(self.tls_key).read_bytes(), Path(self.tls_cert).read_bytes()
        except OSError as error:
            raise Invalid(
                f"Cannot use {self.tls_cert} and {self.tls_key} for TLS ({error.strerror}). "
                "Give a certificate and its key in PEM, the key without a password."
            ) from None
        return grpc.ssl_server_credentials([pair])


def _is_loopback(host: str) -> bool:
    try:
        return ip_address(host.strip("[] ")).is_loopback
    except ValueError:
        return host.strip().lower() == "localhost"
