"""The store in Redis, for replicas on several machines.

    feedline:layout           the layout's version
    feedline:{NAME}:job       a hash of uid, revision and state
    feedline:{NAME}:journal   a list
    feedline:{NAME}:notes     a hash by writer, each value after the time of its writing

Each operation on a job is one script, and so atomic and one round trip. Redis cannot roll back,
so a script makes all its checks before its first write. Values stay strings throughout, because
Lua's numbers are doubles.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import redis
from redis.sentinel import SentinelConnectionPool

from feedline_server.errors import StoreError, StoreUnavailable
from feedline_server.store.protocol import NOTE_LIFE, StoredJob, check_layout
from feedline_server.store.redis_url import FORMS, addresses, client_for, without_secrets

LAYOUT = 1
_LAYOUT_KEY = "feedline:layout"

# A primary that has been demoted still answers reads, with what may be old. This write changes
# nothing, and only shows that.
_ON_PRIMARY = """
local reply = redis.pcall('PERSIST', KEYS[1])
if type(reply) == 'table' and string.find(reply.err, 'READONLY') then return reply end
"""
# Entries are pushed one by one, because `unpack` fails at about 8,000 values.
_CREATE = """
local uid = redis.call('HGET', KEYS[1], 'uid')
if uid then return uid == ARGV[1] and 1 or 0 end
redis.call('HSET', KEYS[1], 'uid', ARGV[1], 'revision', '0', 'state', ARGV[2])
redis.call('DEL', KEYS[2], KEYS[3])
for i = 3, #ARGV do redis.call('RPUSH', KEYS[2], ARGV[i]) end
return 1
"""
_REPLACE = """
redis.call('HSET', KEYS[1], 'uid', ARGV[1], 'revision', '0', 'state', ARGV[2])
redis.call('DEL', KEYS[2], KEYS[3])
for i = 3, #ARGV do redis.call('RPUSH', KEYS[2], ARGV[i]) end
"""
_PUT_NOTE = """
if redis.call('HGET', KEYS[1], 'uid') ~= ARGV[1] then return end
local now = redis.call('TIME')[1]
redis.call('HSET', KEYS[3], ARGV[2], now .. ' ' .. ARGV[3])
local notes = redis.call('HGETALL', KEYS[3])
for i = 1, #notes, 2 do
  local age = tonumber(now) - tonumber(string.match(notes[i + 1], '^%d+'))
  if age > tonumber(ARGV[4]) then redis.call('HDEL', KEYS[3], notes[i]) end
end
"""
_READ = """
local job = redis.call('HMGET', KEYS[1], 'uid', 'revision', 'state')
if not job[1] then return {} end
return {job, redis.call('LRANGE', KEYS[2], ARGV[1], -1), redis.call('TIME')}
"""
_COMMIT = """
local job = redis.call('HMGET', KEYS[1], 'uid', 'revision')
if job[1] ~= ARGV[1] or job[2] ~= ARGV[2] then return 0 end
redis.call('HSET', KEYS[1], 'revision', ARGV[3], 'state', ARGV[4])
for i = 5, #ARGV do redis.call('RPUSH', KEYS[2], ARGV[i]) end
return 1
"""

_STARTS_EMPTY = (
    " A Redis that has only a snapshot starts empty under that setting, so first save each job "
    "with `feedline export`."
)
# A setting, its one safe value, what any other risks, and what to mind when changing it.
_SAFE_SETTINGS = (
    ("appendonly", "yes", "a restart loses every change since the last snapshot", _STARTS_EMPTY),
    ("appendfsync", "always", "a crash can lose acknowledged changes", ""),
    ("maxmemory-policy", "noeviction", "jobs can be evicted when memory is short", ""),
)

# Refusals that end without any change on our side.
_PASSING = (
    redis.ConnectionError,
    redis.TimeoutError,
    redis.exceptions.OutOfMemoryError,
    redis.exceptions.ReadOnlyError,
)
_PASSING_REPLY = re.compile(r"\b(BUSY|MASTERDOWN|MISCONF|NOREPLICAS|OOM|READONLY)\b")
_DEMOTED = re.compile(r"\b(MASTERDOWN|READONLY)\b")


class RedisStore:
    """A `Store` that connects on first use, and again after a restart or a failover."""

    def __init__(self, url: str) -> None:
        self._label = f"The store at {without_secrets(url)}"
        self._layout_checked = False
        try:
            self._client = client_for(url)
        except (TypeError, ValueError, redis.RedisError):
            # The cause is left out because it can quote the password.
            raise StoreError(
                f"{self._label} has an address that Feedline cannot use. Give the path of a SQLite "
                f"file, {FORMS}, with the password percent-encoded and only redis-py's options."
            ) from None

    def create(self, name: str, uid: str, state: str, entries: Sequence[str]) -> bool:
        return bool(self._run(_CREATE, name, uid, state, *entries))

    def replace(self, name: str, uid: str, state: str, entries: Sequence[str]) -> None:
        self._run(_REPLACE, name, uid, state, *entries)

    def read(self, name: str, since: int = 0) -> StoredJob | None:
        if not (reply := self._run(_ON_PRIMARY + _READ, name, since)):
            return None
        (uid, revision, state), entries, (seconds, micros) = reply
        return StoredJob(uid, int(revision), state, entries, int(seconds) + int(micros) / 1e6)

    def commit(
        self, name: str, uid: str, revision: int, state: str, entries: Sequence[str] = ()
    ) -> bool:
        return bool(self._run(_COMMIT, name, uid, revision, revision + 1, state, *entries))

    def put_note(self, name: str, uid: str, writer: str, text: str) -> None:
        self._run(_PUT_NOTE, name, uid, writer, text, NOTE_LIFE)

    def notes(self, name: str) -> dict[str, str]:
        with self._connection() as client:
            notes = client.hgetall(_keys(name)[2])
        return {writer: note.partition(" ")[2] for writer, note in notes.items()}

    def delete(self, name: str) -> bool:
        with self._connection() as client:
            return bool(client.delete(*_keys(name)))

    def names(self) -> list[str]:
        pattern = _keys("*")[0]
        prefix, suffix = pattern.split("*")
        with self._connection() as client:
            client.eval(_ON_PRIMARY, 1, _LAYOUT_KEY)
            keys = set(client.scan_iter(match=pattern, count=1000))
        return sorted(key.removeprefix(prefix).removesuffix(suffix) for key in keys)

    def ping(self) -> None:
        with self._connection() as client:
            if isinstance(client.connection_pool, SentinelConnectionPool):
                # An old primary takes writes for some seconds after a failover, and then drops
                # them. Asking for the address closes the connections to any other.
                with suppress(redis.RedisError):
                    client.connection_pool.get_master_address()
            client.eval(_ON_PRIMARY, 1, _LAYOUT_KEY)

    def check_writable(self) -> None:
        with self._connection() as client:
            client.set(_LAYOUT_KEY, LAYOUT, nx=True)  # Refused like any write, though it is none.

    def aliases(self) -> set[str]:
        with self._connection() as client:
            pool, process = client.connection_pool, _info(client).get("run_id")
        number = pool.connection_kwargs.get("db", 0)
        return addresses(pool) | ({f"{process}/{number}"} if process else set())

    def warnings(self) -> list[str]:
        with self._connection() as client:
            settings = _settings(client)
        return [
            f"{self._label} has {setting} set to {value}, so {risk}. "
            f"Run `CONFIG SET {setting} {safe}` on the live server, and only then put it into "
            f"Redis's configuration or your provider's settings.{caution}"
            for setting, safe, risk, caution in _SAFE_SETTINGS
            if (value := settings.get(setting)) not in (safe, None)
        ]

    def close(self) -> None:
        self._client.close()
        if isinstance(pool := self._client.connection_pool, SentinelConnectionPool):
            for sentinel in pool.sentinel_manager.sentinels:
                sentinel.close()

    def _run(self, script: str, name: str, *arguments: str | int) -> Any:
        # Sending the short script each time leaves nothing for a restart to forget.
        with self._connection() as client:
            return client.eval(script, 3, *_keys(name), *arguments)

    @contextmanager
    def _connection(self) -> Iterator[Any]:
        """The client, with its errors translated."""
        try:
            if not self._layout_checked:
                self._check_layout()
            yield self._client
        except redis.RedisError as error:
            moved = isinstance(error, redis.ReadOnlyError | redis.TimeoutError)
            if moved or _DEMOTED.search(str(error)):
                # A new connection looks the name up again, and so finds a new primary or address.
                self._client.connection_pool.disconnect(inuse_connections=False)
            raise self._translate(error) from error

    def _check_layout(self) -> None:
        if self._client.get(_LAYOUT_KEY) is None:
            self._client.set(_LAYOUT_KEY, LAYOUT, nx=True)
        check_layout(self._label, self._client.get(_LAYOUT_KEY), LAYOUT)
        self._layout_checked = True

    def _translate(self, error: redis.RedisError) -> Exception:
        if isinstance(error, redis.AuthenticationError):
            return StoreError(
                f"{self._label} refused the user name or password. "
                "Set FEEDLINE_STORE_PASSWORD, or give them as redis://USER:PASSWORD@HOST or "
                "redis://:PASSWORD@HOST."
            )
        if isinstance(error, _PASSING) or _PASSING_REPLY.search(str(error)):
            return StoreUnavailable(f"{self._label} is unavailable: {error}")
        return StoreError(f"{self._label} cannot be used: {error}")


def _info(client: Any) -> dict[str, Any]:
    with suppress(redis.ResponseError):
        return dict(client.info())
    return {}


def _settings(client: Any) -> dict[str, str | None]:
    """Managed services often refuse CONFIG. INFO has all that matters but appendfsync."""
    with suppress(redis.ResponseError):
        return {name: client.config_get(name).get(name) for name, *_ in _SAFE_SETTINGS}
    info = _info(client)
    return {
        "appendonly": {0: "no", 1: "yes"}.get(info.get("aof_enabled", -1)),
        "maxmemory-policy": info.get("maxmemory_policy"),
    }


def _keys(name: str) -> list[str]:
    return [f"feedline:{{{name}}}:{part}" for part in ("job", "journal", "notes")]
