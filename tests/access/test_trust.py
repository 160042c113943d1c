import socket

import pytest
from hypothesis import given
from hypothesis import strategies as st

from jan_api.access.trust import Trust
from jan_api.errors import GatewayError


def status(check, *arguments):
    try:
        check(*arguments)
    except GatewayError as error:
        return error.status
    return 200


@pytest.mark.parametrize(
    "host",
    [
        *("localhost", "LOCALHOST:1337", "localhost.", "0.0.0.0:1337", "Host.Docker.Internal:80"),
        *("127.0.0.1:1337", "127.8.9.1", "10.0.0.5", "172.16.4.4:8080", "172.31.255.255", "192.168.1.20"),
        *("169.254.1.1", "100.64.0.1", "100.127.255.254:1337", "[::1]", "[0:0:0:0:0:0:0:1]:1337", "[::]"),
        *("[fd7a:115c:a1e0::1]:1337", "[FE80::1%25eth0]:1337", "[::ffff:192.168.1.2]"),
    ],
)
def test_local_hosts_need_no_entry(host):
    assert status(Trust([]).check_host, host) == 200


@pytest.mark.parametrize(
    "host",
    [
        *("example.com", "localhost.example.com", "127.0.0.1.example.com", "notlocalhost", "2130706433"),
        *("8.8.8.8", "172.32.0.1", "100.128.0.1", "203.0.113.9", "[2001:db8::1]", "[::ffff:8.8.8.8]"),
        *("localhost@example.com", "example.com@localhost", "localhost:1337,example.com", "localhost:http"),
        *("http://localhost", "localhost/", "[::1", "[localhost]", ":1337", "localhost\n"),
    ],
)
def test_other_hosts_are_refused(host):
    assert status(Trust([]).check_host, host) == 403


@pytest.mark.parametrize("host", [None, ""])
def test_a_host_is_needed_even_when_any_would_do(host):
    assert status(Trust(["*"]).check_host, host) == 400


def test_this_machine_is_trusted_under_its_own_names(monkeypatch):
    monkeypatch.setattr(socket, "gethostname", lambda: "Studio.lan")
    trust = Trust([])
    hosts = ["studio.lan:1337", "STUDIO", "studio.local", "studio.example.com"]
    assert [status(trust.check_host, host) for host in hosts] == [200, 200, 200, 403]


@pytest.mark.parametrize(
    ("entry", "host"),
    [
        ("ai.example.com", "AI.example.com:8443"),
        (" AI.Example.com:443 ", "ai.example.com"),
        ("https://ai.example.com/v1/", "ai.example.com"),
        ("ai.example.com.", "ai.example.com"),
        ("bücher.example", "xn--bcher-kva.example"),
        ("2001:DB8:0::1", "[2001:db8::1]:1337"),
        ("[2001:db8::1]:1337", "[2001:db8::1]"),
    ],
)
def test_an_entry_is_understood_however_it_is_written(entry, host):
    trust = Trust([entry])
    assert status(trust.check_host, host) == 200
    assert status(trust.check_host, f"other.{host}") == 403


@pytest.mark.parametrize(
    ("origin", "entries", "expected"),
    [
        ("http://localhost:3000", [], 200),
        ("https://127.0.0.1", [], 200),
        ("http://[::1]:5173", [], 200),
        ("tauri://localhost", [], 200),
        ("http://192.168.1.20:1337", [], 200),
        ("http://192.168.1.20:8080", [], 403),
        ("http://192.168.1.21:1337", [], 403),
        ("http://0.0.0.0:3000", [], 403),
        ("http://localhost.example.com", [], 403),
        ("http://localhost@example.com", [], 403),
        ("localhost", [], 403),
        ("", [], 403),
        ("null", ["null"], 403),
        ("app://obsidian.md", [], 403),
        ("app://obsidian.md", ["app://obsidian.md"], 200),
        ("app://obsidian.md", ["obsidian.md"], 200),
        ("https://obsidian.md", ["app://obsidian.md"], 403),
        ("https://chat.example.com", ["HTTPS://Chat.Example.com:443/"], 200),
        ("http://chat.example.com", ["https://chat.example.com"], 403),
        ("https://chat.example.com:8443", ["https://chat.example.com"], 403),
        ("https://chat.example.com:8443", ["chat.example.com"], 200),
        ("https://example.com", ["*"], 200),
    ],
)
def test_origins(origin, entries, expected):
    assert status(Trust(entries).check_origin, origin, "192.168.1.20:1337") == expected


def test_the_gateways_own_origin_follows_the_host_of_each_request():
    trust = Trust([])
    assert status(trust.check_origin, "https://10.0.0.5", "10.0.0.5:443") == 200
    assert status(trust.check_origin, "https://10.0.0.5", "10.0.0.6") == 403


def test_a_refusal_says_what_to_add_and_quotes_only_a_plain_name():
    with pytest.raises(GatewayError, match=r"`ai\.example\.com`.*trusted_hosts"):
        Trust([]).check_host("ai.example.com")
    with pytest.raises(GatewayError, match="malformed") as refusal:
        Trust([]).check_host("<b>\x1b[2J")
    assert "<b>" not in refusal.value.message


@given(st.text() | st.text("[]:/.%@*-09afhtpé \n"))
def test_any_text_gets_a_verdict(text):
    trust = Trust([text])
    assert status(trust.check_host, text) in (200, 400, 403)
    assert status(trust.check_origin, text, text) in (200, 403)
