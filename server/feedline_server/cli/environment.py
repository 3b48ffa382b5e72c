"""The FEEDLINE_ variables, beyond one for each option: secrets in files, and unknown names."""

import difflib
import getpass
import os
import re
from pathlib import Path
from typing import Any

from typer.core import TyperCommand

from feedline import InvalidError
from feedline._credentials import PinnedUrl, secret
from feedline_server.cli.terminal import err, plain

_STORE, _PASSWORD = "FEEDLINE_STORE", "FEEDLINE_STORE_PASSWORD"
_SECRETS = ("FEEDLINE_TOKEN", "FEEDLINE_READER_TOKEN", _STORE, _PASSWORD)
_NO_OPTIONS = {
    *("FEEDLINE_TLS", "FEEDLINE_KEEPALIVE", "FEEDLINE_NO_SAMPLING", _PASSWORD),
    *(f"{name}_FILE" for name in _SECRETS),
}
_OF_A_SERVICE = re.compile(
    r"FEEDLINE_(\w+_)?"
    r"(SERVICE_HOST=|SERVICE_PORT(_\w+)?=|PORT=(tcp|udp|sctp)://|PORT_\d+_(TCP|UDP|SCTP)(_\w+)?=)"
)
"""What Kubernetes sets in every pod for a Service whose name begins with "feedline"."""


class Verb(TyperCommand):
    """A command whose options, unless they are typed, are completed from the environment."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        for name, value in list(os.environ.items()):
            if _OF_A_SERVICE.match(f"{name}={value}"):
                del os.environ[name]
        if os.environ.get(f"{_STORE}_FILE"):  # It replaces the store that an image has set.
            os.environ.pop(_STORE, None)
        return super().parse_args(ctx, args)

    def invoke(self, ctx: Any) -> Any:
        if self.name != "serve":  # It has a log to warn in.
            for warning in unused_variables(ctx):
                err.print(f"warning: {plain(warning)}")
        for option in self.params:
            name, variable = str(option.name), str(option.envvar)
            if variable in _SECRETS and not is_typed(ctx, name):
                ctx.params[name] = secret(variable) or ctx.params[name]
            if variable == _STORE and "://" in (url := ctx.params[name] or ""):
                ctx.params[name] = _with_password(url, typed=is_typed(ctx, name))
            if variable == "FEEDLINE_URL" and not (is_typed(ctx, name) or os.environ.get(variable)):
                ctx.params[name] = _local_server()
        return super().invoke(ctx)


def name_the_user() -> None:
    """Libraries such as PyTorch fail under a user id with no passwd entry, as a pod's may be."""
    try:
        getpass.getuser()
    except (KeyError, OSError):
        os.environ["USER"] = str(os.getuid())
    try:
        Path.home()
    except RuntimeError:
        os.environ["HOME"] = "/"  # As Docker does. In /tmp, anyone could plant a configuration.


def is_typed(context: Any, parameter: str) -> bool:
    """Tell whether a parameter was given on the command line."""
    return bool(context.get_parameter_source(parameter).name == "COMMANDLINE")


def unused_variables(context: Any) -> list[str]:
    """Return a warning for each FEEDLINE_ variable that has no effect."""
    verbs = context.find_root().command.commands.values()
    known = _NO_OPTIONS | {option.envvar for verb in verbs for option in verb.params}
    stems = sorted(name.removeprefix("FEEDLINE_") for name in known if name)
    warnings = []
    for name, value in sorted(os.environ.items()):
        if value and name.startswith("FEEDLINE_") and name not in known:
            stem = name.removeprefix("FEEDLINE_").upper()
            (nearest,) = difflib.get_close_matches(stem, stems, n=1, cutoff=0)
            warnings.append(
                f"{name} is not a setting, and has no effect. The nearest is FEEDLINE_{nearest}."
            )
    is_given = os.environ.get(_PASSWORD) or os.environ.get(f"{_PASSWORD}_FILE")
    if is_given and context.info_name == "serve" and "://" not in context.params["store"]:
        warnings.append(f"{_PASSWORD} has no effect, since the store is SQLite. Set {_STORE}.")
    return warnings


def _with_password(url: str, *, typed: bool) -> str:
    from feedline_server.store.redis_url import has_password, with_password

    if not has_password(url):
        password = secret(_PASSWORD)
        return with_password(url, password) if password else url
    if not typed and secret(_PASSWORD):
        raise InvalidError(f"The store's URL has a password, and {_PASSWORD} gives one. Keep one.")
    return url


def _local_server() -> str:
    """Return the URL of the server that `serve` would start in this environment."""
    host = os.environ.get("FEEDLINE_HOST") or "127.0.0.1"
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    port = os.environ.get("FEEDLINE_HTTP_PORT") or "7471"
    address = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
    certificate = os.environ.get("FEEDLINE_TLS_CERT")
    if certificate and not os.environ.get("FEEDLINE_TLS"):
        return PinnedUrl.of(f"https://{address}", certificate)
    return address
