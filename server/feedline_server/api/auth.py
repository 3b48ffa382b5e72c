"""Who may do what, by bearer token."""

import hashlib
import hmac
import re

from feedline_server.errors import Denied, Invalid, Unauthenticated

_PRINTABLE = re.compile(r"[!-~]+")


class Tokens:
    """The server's two tokens. With neither, everybody may do everything."""

    def __init__(self, token: str | None, reader_token: str | None) -> None:
        given = {"FEEDLINE_TOKEN": token, "FEEDLINE_READER_TOKEN": reader_token}
        for name, value in given.items():
            if value and not _PRINTABLE.fullmatch(value):
                raise Invalid(f"{name} must be printable ASCII with no space, to fit in a header.")
        if token and token == reader_token:
            raise Invalid("FEEDLINE_READER_TOKEN must differ from FEEDLINE_TOKEN.")
        self.are_set = bool(token or reader_token)
        self._hashes = [_hash(value) if value else b"" for value in given.values()]

    def check(self, authorization: str | None, *, changes: bool) -> None:
        """Refuse a request by its header, and by whether it would change a job."""
        if not self.are_set:
            return
        scheme, _, shown = (authorization or "").strip().partition(" ")
        if scheme.lower() != "bearer":
            raise Unauthenticated(
                "This server needs a token. Set FEEDLINE_TOKEN, pass token=, or send the header "
                "`Authorization: Bearer TOKEN`."
            )
        # Hashes have one length, so the time taken tells nothing of a token, not even its length.
        is_full, is_reader = (hmac.compare_digest(_hash(shown.strip()), h) for h in self._hashes)
        if not (is_full or is_reader):
            raise Unauthenticated("The token is wrong. Use one that the server was started with.")
        if changes and not is_full:
            raise Denied("The reader token may change no job. Use the server's FEEDLINE_TOKEN.")

    def may_change(self, authorization: str | None) -> bool:
        """Tell whether a request that has been let in could also change a job."""
        try:
            self.check(authorization, changes=True)
        except Denied:
            return False
        return True


def _hash(token: str) -> bytes:
    return hashlib.sha256(token.encode(errors="replace")).digest()
