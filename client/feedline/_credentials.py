"""The access token that a client sends, and the TLS certificates that it trusts."""

import os
import re
import ssl
from pathlib import Path

from feedline.errors import InvalidError

Tls = bool | str | os.PathLike[str] | None

_WORDS = {"": False, "0": False, "false": False, "1": True, "true": True}
_CERTIFICATE = re.compile("-----BEGIN CERTIFICATE-----.*?-----END CERTIFICATE-----", re.DOTALL)


class PinnedUrl(str):
    """A URL whose server must show one certificate, whatever its names and whoever signed it."""

    file: str
    certificate: bytes

    @classmethod
    def of(cls, url: str, file: str) -> "PinnedUrl":
        """Pin the first certificate of a PEM file. Any others are its authorities'."""
        pinned = cls(url)
        pinned.file = file
        try:
            first, *_ = _CERTIFICATE.findall(Path(file).read_text("ascii", errors="ignore"))
            pinned.certificate = ssl.PEM_cert_to_DER_cert(first)
        except (OSError, ValueError) as error:
            cause = error.strerror if isinstance(error, OSError) else "it is no certificate in PEM"
            raise InvalidError(f"Cannot use the server's certificate {file}: {cause}.") from None
        return pinned


def secret(name: str) -> str | None:
    """Return a variable's value, or the line in the file that NAME_FILE names. Empty is unset."""
    value, file = os.environ.get(name), os.environ.get(f"{name}_FILE")
    if not file:
        return value or None
    if value:
        raise InvalidError(f"Both {name} and {name}_FILE are set. Keep one of them.")
    try:
        value = Path(file).read_text("utf-8-sig").rstrip("\n")
    except OSError as error:
        fault = f"cannot be read ({error.strerror}). Correct the path, or the file's mode"
    except UnicodeError:
        fault = "is not UTF-8. Save it as that"
    else:
        if value.strip():
            return value
        fault = "is empty. Put the value into it, or unset the variable"
    raise InvalidError(f"{name}_FILE names {file}, which {fault}.")


def authorization(token: str | None) -> dict[str, str]:
    """Return the header for a token: by default FEEDLINE_TOKEN, or else FEEDLINE_READER_TOKEN."""
    if token is None:
        token = secret("FEEDLINE_TOKEN") or secret("FEEDLINE_READER_TOKEN")
    if not token:
        return {}
    if not (isinstance(token, str) and re.fullmatch(r"[!-~]+", token.strip())):
        raise InvalidError("The token must be a string of printable ASCII with no space.")
    return {"authorization": f"Bearer {token.strip()}"}


def trusted(tls: Tls) -> bool | str:
    """Return False for no TLS, True for the usual authorities, or the PEM of those to trust.

    The default is FEEDLINE_TLS.
    """
    if tls is None:
        setting = os.environ.get("FEEDLINE_TLS", "")
        tls = _WORDS.get(setting.lower(), setting)
    if isinstance(tls, bool):
        return tls
    try:
        text = Path(tls).read_text("ascii", errors="ignore")
    except (OSError, TypeError, ValueError):
        text = ""
    if "-----BEGIN CERTIFICATE-----" not in text:
        raise InvalidError(
            f"tls must be True, False or the path of a certificate in PEM, and {tls!r:.200} is not."
        )
    return text
