"""Settings from the environment: secrets in files, Redis's password, and stray variables."""

import getpass
import os
from importlib.metadata import version
from pathlib import Path

import pytest

from feedline import InvalidError
from feedline._credentials import authorization, secret
from feedline_server.api.settings import Settings
from feedline_server.errors import Invalid
from feedline_server.store.redis_url import client_for, has_password, with_password

PASSWORD = " p@ss:/?#%41&'é\\ "


@pytest.mark.parametrize("name", ["FEEDLINE_TOKEN", "FEEDLINE_READER_TOKEN"])
@pytest.mark.parametrize("saved", [b"abc", b"abc\n", b"\xef\xbb\xbfabc\r\n\r\n"])
def test_the_client_reads_a_token_from_a_file(tmp_path, monkeypatch, name, saved):
    (tmp_path / "token").write_bytes(saved)
    monkeypatch.setenv(name, "")
    monkeypatch.setenv(f"{name}_FILE", str(tmp_path / "token"))
    assert secret(name) == "abc"
    assert authorization(None) == {"authorization": "Bearer abc"}
    monkeypatch.setenv(name, "abc")
    with pytest.raises(InvalidError, match=f"Both {name} and {name}_FILE"):
        authorization(None)


@pytest.mark.parametrize("name", ["TOKEN", "READER_TOKEN", "STORE", "STORE_PASSWORD"])
@pytest.mark.parametrize(
    ("saved", "fault"),
    [(None, "No such file"), (b"\n", "is empty"), ("abc".encode("utf-16"), "not UTF-8")],
)
def test_a_secrets_file_that_is_of_no_use_stops_the_server(tmp_path, verb, name, saved, fault):
    if saved:
        (tmp_path / "secret").write_bytes(saved)
    store = {"STORE": "unix:///none"} if name == "STORE_PASSWORD" else {}
    code, said = verb("serve", **store, **{f"{name}_FILE": "secret"})
    assert (code, f"FEEDLINE_{name}_FILE names secret" in said, fault in said) == (1, True, True)


@pytest.mark.parametrize(
    "url",
    ["redis://h", "rediss://me@h:1/2", "redis://:@h", "unix:///a@b", "redis+sentinel://a,b:1/s"],
)
def test_a_password_of_any_characters_fits_every_form_of_url(url):
    whole = with_password(url, PASSWORD)
    options = client_for(whole).connection_pool.connection_kwargs
    assert (options["password"], options.get("username")) == (
        PASSWORD,
        "me" * ("me@" in url) or None,
    )
    assert (has_password(url), has_password(whole)) == (False, True)


@pytest.mark.parametrize("address", ["127.0.0.1", "127.0.1.1", "::1", "[::1]", "localhost"])
def test_ports_published_on_loopback_need_no_token(address):
    Settings(host="0.0.0.0", published_on=address).check_access("0.0.0.0")
    with pytest.raises(Invalid, match="--insecure"):
        Settings(host="0.0.0.0").check_access("0.0.0.0")


@pytest.mark.parametrize("address", ["0.0.0.0", "[::]", "192.0.2.1", "localhost.example"])
def test_ports_published_elsewhere_need_a_token(address):
    Settings(published_on=address, token="abc").check_access("0.0.0.0")
    with pytest.raises(Invalid, match=r"BIND.*FEEDLINE_TOKEN"):
        Settings(published_on=address, insecure=True).check_access("0.0.0.0")


def test_a_variable_that_is_no_setting_gets_the_nearest_name(verb):
    _, said = verb(
        "verify", TOKNE="hidden", PORT="7470", KEEPALIVE=2, NO_SAMPLING=1, MIN_DAYS=1, NONE=""
    )
    assert (
        "FEEDLINE_TOKNE is not a setting, and has no effect. The nearest is FEEDLINE_TOKEN." in said
    )
    assert (said.count("warning: "), "FEEDLINE_PORT is" in said, "hidden" in said) == (
        2,
        True,
        False,
    )


def test_a_user_id_without_a_passwd_entry_gets_a_name_and_a_home(verb, monkeypatch):
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(os, "getuid", lambda: 1_000_710_000)
    assert verb("--help")[0] == 0
    assert (getpass.getuser(), Path.home()) == ("1000710000", Path("/"))


def test_serve_logs_its_version_first_and_passes_over_services(verb):
    services = {
        **dict.fromkeys(("PORT", "GRPC_PORT", "PORT_7470_TCP"), "tcp://127.0.0.1:7470"),
        **dict.fromkeys(("SERVICE_HOST", "GRPC_PORT_7470_TCP_ADDR"), "127.0.0.1"),
        **dict.fromkeys(("SERVICE_PORT", "GRPC_SERVICE_PORT_GRPC"), "7470"),
    }
    code, said = verb("serve", "gone.yaml", **services, CASHE="x")
    first, warning, error = said.splitlines()
    assert (code, "FEEDLINE_CACHE." in warning, "gone.yaml" in error) == (1, True, True)
    assert f"Feedline {version('feedline')} is starting" in first
