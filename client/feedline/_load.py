"""A loader with a server of its own. This is the one place where the client imports the server."""

import importlib.util
import inspect
import logging
import os
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from feedline import _checkpoint
from feedline._batches.pipeline import Batch
from feedline._distributed.launch import SharedName
from feedline._rpc.session import Session
from feedline.errors import InvalidError
from feedline.loader import Loader

if TYPE_CHECKING:
    from feedline_server.embedding.single_job import SingleJob

_log = logging.getLogger("feedline")
_LOADER_KEYS = inspect.signature(Loader).parameters.keys() - {"address", "job", "tls"}


def load(
    data: Any,
    *,
    weights: Mapping[str, float] | None = None,
    cache: str | os.PathLike[str] | None = None,
    data_roots: Sequence[str | os.PathLike[str]] = (),
    **keys: Any,
) -> "LocalLoader":
    """Prepare data, and return a Loader with a server of its own, which ends when it is closed.

    It starts at step 0 on the data as it is now. One `for` is one epoch, unless `steps`, `epochs`
    or `tokens` says where the job ends.

    Args:
        data: A `datasets.Dataset`, an Arrow table, a DataFrame, a list of dicts, a path, a source
            spec, or a dict of these by name.
        weights: Each source's weight, by name. The default is by size.
        cache: The folder for prepared data. The default is FEEDLINE_CACHE, then `.feedline/cache`.
        data_roots: Folders and URL prefixes from which a change may bring in data, besides the
            working folder and those of the first data.
        **keys: The keys of a job, of a source (for every source) and of `Loader`. A key that two
            of them have is the loader's or the job's; a source's own goes into its spec.
    """
    if importlib.util.find_spec("feedline_server") is None:
        raise InvalidError(
            "load() runs a server, and only the client is installed. Install the whole package, "
            "`feedline`, in place of `feedline-client`, or connect to a server with Loader."
        )
    from feedline_server.embedding.single_job import SingleJob

    options = {key: keys.pop(key) for key in _LOADER_KEYS & keys.keys()}
    options["tls"] = False  # Whatever FEEDLINE_TLS says of other servers.
    if options.get("split", "train") == "train":
        options.setdefault("start_step", 0)
    Loader("localhost:0", "default", **options)  # Refuse a wrong option before a long preparation.
    launch = SharedName.next(options.get("rank"), options.get("world_size"))
    served = SingleJob(
        data,
        keys,
        weights=weights,
        cache=cache,
        data_roots=[data_roots] if isinstance(data_roots, str | os.PathLike) else data_roots,
        token=options.get("token"),
        launch=launch.text,
        other_keys=[*_LOADER_KEYS, "weights", "cache", "data_roots"],
    )
    return LocalLoader(served, options, launch)


class LocalLoader(Loader):
    """The Loader that `load` returns.

    Attributes:
        url: Its server's REST API and dashboard.
        address: Its server's gRPC address, for another Loader.
        job: Its job's name.
    """

    def __init__(self, served: "SingleJob", options: Mapping[str, Any], launch: SharedName) -> None:
        self._ending = ExitStack()
        self._ending.callback(served.close)
        stop = weakref.finalize(self, _stop, self._ending.close, threading.current_thread())
        # At `atexit` it would be too late: by then no thread pool takes work.
        threading._register_atexit(stop)  # type: ignore[attr-defined]
        self.url, self.address, self.job = (
            served.server.url,
            served.server.address,
            served.spec.name,
        )
        super().__init__(self.address, self.job, **options)
        self._ending.callback(self._channel.close)
        self._served, self._launch = served, launch

    def __repr__(self) -> str:
        where = "closed" if self._closed else f"at {self.url}"
        return f"<feedline.Loader of the job {self.job!r}, {where}>"

    def _new_session(self) -> Session:
        session = super()._new_session()
        self._ending.callback(session.disconnect)
        if session.world_size > 1 and not self._launch.is_on_all_ranks:
            _log.warning(
                "load() cannot find the other ranks, so each has a server of its own. Nothing "
                "checks that they have the same data, and a change over REST would reach one "
                "alone. Launch with torchrun, or call init_process_group() before load()."
            )
        return session

    def __iter__(self) -> Iterator[Batch]:  # type: ignore[override]
        self._check_open()
        if self.split == "train" and self._session.ended:
            _log.warning(
                "This loop gets no batch, since the job has ended at step %d. For more, give "
                "load() a later end or, for streamed data, `steps_per_epoch`. seek(0) starts over.",
                self.step,
            )
        spec = self._served.spec
        if self.split == "eval" or spec.steps or spec.epochs or spec.tokens:
            return super().__iter__()
        return self.epoch()

    def state_dict(self) -> dict[str, Any]:
        """Return the position and, since the server ends with the process, the job's changes."""
        return super().state_dict() | {"changes": self._served.saved_changes()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a checkpoint, with the changes that the job had by then."""
        self._check_open()
        at, _ = _checkpoint.read_state(state)
        if "changes" in state:
            self._served.restore_changes(state["changes"], at.step, at.identity, at.history)
        super().load_state_dict(state)

    def _send_change(self, change: dict[str, Any]) -> dict[str, Any]:
        self._check_open()
        return super()._send_change(self._served.with_files(change))

    def _close(self, *, finished: bool, timeout: float | None = None) -> None:
        try:
            super()._close(finished=finished, timeout=timeout)
        finally:
            self._ending.close()


def _stop(close: Callable[[], None], owner: threading.Thread) -> None:
    """Garbage may be collected in one of the server's own threads, which cannot wait for it."""
    if threading.current_thread() in (owner, threading.main_thread()):
        close()
    else:
        threading.Thread(target=close).start()
