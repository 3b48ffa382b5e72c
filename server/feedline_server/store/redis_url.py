"""Redis's URLs: the client that one stands for, and the other ways to write it."""

import os
import re
import socket
from contextlib import suppress
from typing import Any
from urllib.parse import quote, unquote, urlsplit

import redis
from redis.backoff import NoBackoff
from redis.connection import parse_url
from redis.retry import Retry
from redis.sentinel import Sentinel, SentinelConnectionPool

from feedline_server.store.protocol import TIMEOUT

FORMS = (
    "redis://[:PASSWORD@]HOST[:PORT][/NUMBER] (rediss:// for TLS), unix:///PATH or "
    "redis+sentinel://[:PASSWORD@]HOST[:PORT],.../SERVICE[/NUMBER]"
)
_PORT, _SENTINEL_PORT = 6379, 26379
_SENTINEL = re.compile(r"(rediss?)\+sentinel://([^/]*@)?([^/@?#]+)/([^/?#]+)(/\d*)?(\?[^#]*)?")


def client_for(url: str) -> redis.Redis:
    """Return a client that never repeats a command. A URL not understood in full raises."""
    options: dict[str, Any] = {
        "decode_responses": True,
        "socket_timeout": TIMEOUT,
        "socket_connect_timeout": TIMEOUT,
        "retry": Retry(NoBackoff(), 0),
    }
    match = _SENTINEL.fullmatch(url)
    client = _through_sentinels(match, options) if match else _direct(url, options)
    pool = client.connection_pool
    pool.connection_class(**pool.connection_kwargs)  # Checks the URL's options without connecting.
    return client


def _direct(url: str, options: dict[str, Any]) -> redis.Redis:
    parts = urlsplit(url)
    if parts.scheme != "unix" and (parts.fragment or not re.fullmatch(r"/?\d*", parts.path)):
        raise ValueError("redis-py would take this for database 0")
    return redis.Redis.from_url(url, **options)


def _through_sentinels(url: re.Match[str], options: dict[str, Any]) -> redis.Redis:
    scheme, user, hosts, service, number, query = url.groups("")
    options = options | parse_url(f"{scheme}://{user}primary{number}{query}")
    del options["host"]
    if options.pop("connection_class", None):
        options["ssl"] = True
    shared = {k: v for k, v in options.items() if k.startswith(("socket_", "ssl", "retry"))}
    own = {key: options.pop(f"sentinel_{key}", None) for key in ("username", "password")}
    addresses = [urlsplit(f"//{host}") for host in hosts.split(",")]
    if not all(address.hostname for address in addresses):
        raise ValueError("a Sentinel has no host")
    sentinels = [(str(address.hostname), address.port or _SENTINEL_PORT) for address in addresses]
    manager = Sentinel(sentinels, sentinel_kwargs=shared | own, **options)
    client: redis.Redis = manager.master_for(unquote(service))
    return client


def addresses(pool: Any) -> set[str]:
    """Return the ways to write where a pool has connected. Sentinels outlast their primary."""
    number = int(pool.connection_kwargs.get("db", 0))
    if not isinstance(pool, SentinelConnectionPool):
        return _spellings(pool.connection_kwargs, number)
    primary = dict(zip(("host", "port"), pool.master_address or (), strict=False))
    return _spellings(primary, number) | {
        f"{pool.service_name}@{spelling}"
        for sentinel in pool.sentinel_manager.sentinels
        for spelling in _spellings(sentinel.connection_pool.connection_kwargs, number)
    }


def _spellings(server: dict[str, Any], number: int) -> set[str]:
    """Return the usual ways to write HOST:PORT/NUMBER, by name and by address."""
    if not (host := server.get("host")):
        return set()
    port, hosts = server.get("port", _PORT), {host}
    with suppress(OSError, UnicodeError):
        hosts |= {str(found[4][0]) for found in socket.getaddrinfo(host, port)}
    if hosts & {"127.0.0.1", "::1"}:
        hosts |= {"localhost", "127.0.0.1"}
    return {
        (f"[{name}]" if ":" in name else name) + port_text + path
        for name in hosts
        for port_text in ((f":{port}", "") if port == _PORT else (f":{port}",))
        for path in ((f"/{number}",) if number else ("/0", "/", ""))
    }


def has_password(url: str) -> bool:
    """Tell whether a URL holds Redis's password. That of its Sentinels is another."""
    return bool(re.search(r"://[^/@:]*:.+@|[?&]password=", url))


def with_password(url: str, password: str) -> str:
    """Put a password of any characters into a URL that has none. Any user name stays."""
    scheme, _, rest = url.partition("://")
    user = re.match(r"([^/@:?]*):?@", rest)
    name, place = (user[1], rest[user.end() :]) if user else ("", rest)
    return f"{scheme}://{name}:{quote(os.fsencode(password), safe='')}@{place}"


def without_secrets(url: str) -> str:
    """Works on text, since a malformed URL holds a password too."""
    url = re.sub(r"[?&]\w*password=.*", "", url)
    return re.sub(r"://.*@", "://", url)
