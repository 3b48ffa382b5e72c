"""Reaching a server: choosing a replica, and trying again."""

import json
import logging
import os
import random
import re
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from typing import Any

import grpc

from feedline import errors
from feedline._credentials import Tls, authorization, trusted
from feedline._rpc import status
from feedline._rpc.refusals import Refusals
from feedline._wire import SERVICE
from feedline.errors import FeedlineError, InvalidError, UnavailableError

_log = logging.getLogger("feedline")

_SHUFFLED = {"loadBalancingConfig": [{"pick_first": {"shuffleAddressList": True}}]}
_OPTIONS = [
    ("grpc.max_receive_message_length", -1),
    ("grpc.enable_http_proxy", 0),
    ("grpc.enable_retries", 0),
    ("grpc.service_config", json.dumps(_SHUFFLED)),
    ("grpc.service_config_disable_resolution", 1),
    # A channel is one attempt: it shares no connection, and so no back-off, with another.
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.min_reconnect_backoff_ms", 2_000),  # Despite its name, the time allowed to connect.
    ("grpc.keepalive_timeout_ms", 3_000),
    ("grpc.http2.ping_timeout_ms", 3_000),  # The one that later versions of gRPC go by.
    ("grpc.http2.max_pings_without_data", 0),
    # A fixed window. Probing for one nearly halves the rate.
    ("grpc.http2.bdp_probe", 0),
    ("grpc.http2.lookahead_bytes", 4 << 20),
    ("grpc.http2.max_frame_size", 4 << 20),
]
_OF_ONE_REPLICA = re.compile("cache entry|newer Feedline", re.IGNORECASE)
_MAX_KEEPALIVE = 3600.0
_MAX_BACKOFF = 0.5
QUIET_SECONDS = 3.0


class ProgressTimeout:
    """A timeout that counts the seconds since the last progress, and logs why nothing comes.

    Preparing a job can take hours, so a fixed deadline would fail healthy waits. The server sends
    the reason for a wait, and each new reason restarts the clock. The waiting thread calls `left`;
    the thread that receives replies, which may be another, calls `waiting`, `failed` and
    `recovered`.
    """

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._reason = "the server has sent nothing"
        self._seen_reasons: deque[str] = deque(maxlen=64)
        self._since = self._warned_at = time.monotonic()
        self.refusals = Refusals()

    def restart(self) -> None:
        """Count from now."""
        self._since = self._warned_at = time.monotonic()

    def waiting(self, reason: str) -> None:
        """Record why the server is waiting. Only a reason not seen before counts as progress."""
        self._reason = reason
        if reason not in self._seen_reasons:
            self._seen_reasons.append(reason)
            self._since = time.monotonic()

    def failed(self, error: UnavailableError) -> None:
        """Note an attempt that failed."""
        self._reason = str(error)

    def recovered(self) -> None:
        """Forget what went wrong."""
        self._reason = "the server has sent nothing"

    def left(self) -> float:
        """Return the seconds left, or raise if there are none."""
        now = time.monotonic()
        if now - self._since >= self._timeout:
            if error := self.refusals.error():
                raise error
            raise UnavailableError(f"No progress for {self._timeout:g} s: {self._reason}")
        if now - self._warned_at > QUIET_SECONDS:
            self._warned_at = now + QUIET_SECONDS
            _log.warning("Feedline is waiting: %s", self._reason)
        return self._since + self._timeout - now


class Calls:
    """The service's methods, on one connection."""

    def __init__(self, channel: grpc.Channel, headers: Mapping[str, str], replica: int) -> None:
        self._grpc_channel: Any = channel
        self._headers = tuple(headers.items())
        self.replica = replica

    def close(self) -> None:
        """End the connection, and its calls."""
        self._grpc_channel.close()

    def stream(self, method: str, requests: Iterator[bytes]) -> Any:
        """Start a call that streams both ways."""
        return self._grpc_channel.stream_stream(f"/{SERVICE}/{method}")(
            requests, metadata=self._headers
        )

    def ask(self, method: str, request: bytes, timeout: float) -> Any:
        """Start a call that sends one message. It is an iterator over the replies."""
        call = self._grpc_channel.unary_stream(f"/{SERVICE}/{method}")
        return call(request, timeout=timeout, metadata=self._headers)


class FailoverChannel:
    """Connects to one of several replicas, and moves to the next when that one fails.

    gRPC's own reconnection backs off on a dead address, which would stall training. So each attempt
    opens a new channel, and this class chooses the address and the back-off. The training thread
    and the prefetch thread share it without a lock: a race only changes which replica is tried
    next, or how soon.
    """

    def __init__(self, address: str, token: str | None = None, tls: Tls = None) -> None:
        self._headers, self._trusted = authorization(token), trusted(tls)
        self._addresses = [part.strip() for part in str(address).split(",")]
        if any(":" not in a or a.startswith(("http://", "https://")) for a in self._addresses):
            raise InvalidError(
                f"{address!r} is no gRPC address. Give host:port, such as 'localhost:7470', "
                "or several with commas."
            )
        self._replica = random.SystemRandom().randrange(len(self._addresses))
        self._failures = 0
        self._keepalive = _keepalive()
        self._was_answered = self._lost_its_server = self._closed = False
        self._warned: set[str] = set()

    @contextmanager
    def connect(self, replica: int = 0, ready: Calls | None = None) -> Iterator[Calls]:
        """Connect once, unless `ready` is. What gRPC raises inside comes out as a FeedlineError."""
        address, keepalive = self._address(replica), self._keepalive
        try:
            with closing(ready or self._open(replica)) as calls:
                yield calls
        except grpc.RpcError as error:
            if status.finds_pings_too_frequent(error):
                self._keepalive = min(2 * keepalive, _MAX_KEEPALIVE)
                _log.warning(
                    "%s finds keep-alive pings too frequent, so they now come every %g s. "
                    "Set FEEDLINE_KEEPALIVE to the seconds that the proxy there allows.",
                    *(address, self._keepalive),
                )
            failure = status.translate(error, address)
            if isinstance(failure, UnavailableError) and error.code() != grpc.StatusCode.CANCELLED:
                self._replica, self._lost_its_server = replica + 1, self._was_answered
            raise failure from None

    def open_another(self, current: Calls) -> Calls:
        """Open a connection to a random other address or, if there is one name, to any of its."""
        others = max(1, len(self._addresses) - 1)
        return self._open(current.replica + random.SystemRandom().randint(1, others))

    def close(self) -> None:
        """Refuse to connect from now on, where a wait for the server would be in vain."""
        self._closed = True

    def _open(self, replica: int) -> Calls:
        if self._closed:
            raise InvalidError("This Loader is closed, and its server has ended. Make a new one.")
        channel = self._open_channel(self._address(replica), self._keepalive)
        return Calls(channel, self._headers, replica)

    def _address(self, replica: int) -> str:
        return self._addresses[replica % len(self._addresses)]

    def _open_channel(self, address: str, keepalive: float) -> grpc.Channel:
        options = [*_OPTIONS, ("grpc.keepalive_time_ms", round(keepalive * 1000))]
        if not self._trusted:
            return grpc.insecure_channel(address, options)
        roots = None if self._trusted is True else self._trusted.encode()
        return grpc.secure_channel(address, grpc.ssl_channel_credentials(roots), options)

    def warn(self, sentences: Iterable[str]) -> None:
        """Log those of the server's warnings that this loader has not logged yet."""
        for sentence in sentences:
            if sentence not in self._warned:
                self._warned.add(sentence)
                _log.warning("%s", sentence)

    def answered(self) -> None:
        """Note that an attempt got through."""
        self._failures, self._was_answered, self._lost_its_server = 0, True, False

    def _backoff(self) -> float:
        """Return how long to wait after a failure: not at all, until each replica has failed."""
        self._failures += 1
        rounds = min(self._failures // (len(self._addresses) + 1), 10)
        return min(_MAX_BACKOFF, 0.05 * rounds) * random.SystemRandom().uniform(0.5, 1)

    @contextmanager
    def attempt(
        self,
        progress: ProgressTimeout,
        abandoned: Callable[[], bool],
        expected: Callable[[FeedlineError], bool] = lambda _: False,
        ready: Calls | None = None,
    ) -> Iterator[Calls]:
        """Make one attempt of a retry loop. Errors that no retry can cure are raised.

        If the replica is unavailable, or refuses what another might not, this records why, backs
        off and exits normally, and the next attempt goes to the next replica. `abandoned` tells
        whether the caller itself ended the call, which is no failure of the replica's. `expected`
        tells the refusals that the caller can cure. `ready` is an open connection to move to.
        """
        if ready:
            self._replica = ready.replica
        replica = ready.replica if ready else self._replica
        address, refusals = self._address(replica), progress.refusals
        try:
            with self.connect(replica, ready) as calls:
                yield calls
            return
        except UnavailableError as error:
            if abandoned():
                return
            progress.failed(error)
            refusals.add_down(address)
        except FeedlineError as error:
            wait = self._lost_its_server or bool(_OF_ONE_REPLICA.search(str(error)))
            is_stranger = isinstance(error, errors.NotFoundError | errors.AccessError)
            if expected(error) or not (wait or is_stranger or refusals):
                raise
            if address in refusals:
                time.sleep(_MAX_BACKOFF)  # It may answer before it refuses, which ends a back-off.
            refusals.add(address, error, wait=wait)
            self._replica = replica + 1
        if refused := refusals.error():
            if refusals.are_final(self._addresses):
                raise refused
            self.warn([f"Feedline is trying other servers: {refused}"])
        time.sleep(self._backoff())

    def ask(self, method: str, request: Any, reply_type: Any, timeout: float) -> Any:
        """Retry a call until it is answered, and return its first reply that is not `Waiting`."""
        progress = ProgressTimeout(timeout)
        while True:
            left = progress.left()
            with self.attempt(progress, _expires_in(left * 0.99)) as calls:
                for data in calls.ask(method, request.SerializeToString(), left):
                    self.answered()
                    reply = reply_type.FromString(data)
                    if not (hasattr(reply, "waiting") and reply.HasField("waiting")):
                        return reply
                    progress.waiting(reply.waiting.reason)
                    progress.left()
                raise UnavailableError("the server ended the call without an answer")


def _keepalive() -> float:
    """Return the seconds between pings, by which a server whose machine has hung is noticed."""
    setting = os.environ.get("FEEDLINE_KEEPALIVE") or "1"
    with suppress(ValueError):
        if 1 <= float(setting) <= _MAX_KEEPALIVE:
            return float(setting)
    raise InvalidError(
        f"FEEDLINE_KEEPALIVE must be seconds from 1 to {_MAX_KEEPALIVE:g}, not {setting!r}."
    )


def _expires_in(seconds: float) -> Callable[[], bool]:
    deadline = time.monotonic() + seconds
    return lambda: time.monotonic() >= deadline
