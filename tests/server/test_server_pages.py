"""Which requests an app with no key takes for those of a web page."""

import pytest
from servers import COMPLETIONS
from starlette.testclient import TestClient

from kvdecode.server import create_app

LOCAL, LAN = "127.0.0.1", "192.0.2.1"
NAME = "llm.example.org"
BROWSER = {"Accept-Language": "en"}
OWN_PAGE = BROWSER | {"Origin": f"http://{NAME}"}
OVER_TLS = BROWSER | {"Sec-Fetch-Site": "same-origin", "Sec-Fetch-Mode": "cors"}


def status(app, arrival, method, headers):
    """Of a request that is said to have arrived on an address. Nothing is sent anywhere."""

    async def arrived(scope, receive, send):
        await app(scope | {"server": (arrival, 80)}, receive, send)

    path, body = ("/v1/models", None) if method == "GET" else ("/tokenize", {"prompt": "a"})
    client = TestClient(arrived, headers={"Host": NAME} | headers)
    return client.request(method, path, json=body).status_code


@pytest.mark.parametrize(
    ("method", "headers", "on_loopback", "elsewhere"),
    [
        ("POST", OWN_PAGE, 403, 403),
        ("POST", OWN_PAGE | {"X-Forwarded-Proto": "https", "Authorization": "Bearer a"}, 403, 403),
        ("POST", {"Origin": "null"}, 403, 403),
        ("POST", {"Origin": f"https://{NAME}"}, 403, 403),  # a form that posts to plain HTTP
        ("POST", {"Host": "localhost.example", "Origin": "http://localhost.example"}, 403, 403),
        ("POST", {"Host": "localhost", "Origin": f"http://{NAME}"}, 403, 403),
        ("GET", BROWSER, 403, 403),
        ("GET", {"User-Agent": "Mozilla/5.0"}, 403, 403),
        ("GET", {"Host": "localhost", "Sec-Fetch-Site": "cross-site"}, 403, 403),
        ("GET", {}, 403, 200),
        ("GET", {"Accept-Language": "*", "Sec-Fetch-Mode": "cors"}, 403, 200),  # Node
        ("POST", {"Host": "box:80", "Origin": "http://box:80"}, 403, 200),
        ("GET", BROWSER | {"Host": "box.local"}, 403, 200),
        ("POST", {}, 200, 200),
        ("POST", OVER_TLS | {"Origin": f"https://{NAME}"}, 200, 200),
        ("GET", OVER_TLS | {"Referer": f"https://{NAME}/chat"}, 200, 200),
        ("POST", {"Host": "[::1]:80", "Origin": "http://[::1]:80"}, 200, 200),
        ("GET", BROWSER | {"Host": "app.localhost"}, 200, 200),
    ],
)
def test_by_default_only_what_a_page_could_send_is_refused(
    alone, method, headers, on_loopback, elsewhere
):
    app = create_app(alone)
    for arrival in (LOCAL, "::1", f"::ffff:{LOCAL}"):
        assert status(app, arrival, method, headers) == on_loopback
    assert status(app, LAN, method, headers) == elsewhere


@pytest.mark.parametrize(
    "cure", [{"allowed_hosts": [NAME]}, {"api_key": "a"}, {"cors_origins": [f"http://{NAME}"]}]
)
def test_a_page_of_ones_own_can_be_let_in(alone, cure):
    headers = OWN_PAGE | {"Authorization": "Bearer a"}
    assert status(create_app(alone, **cure), LOCAL, "POST", headers) == 200


def test_a_list_of_names_holds_for_every_client(alone):
    assert status(create_app(alone, allowed_hosts=["other.example"]), LAN, "POST", {}) == 403


def test_starlettes_client_needs_no_setting(alone):
    client = TestClient(create_app(alone))
    assert client.get("/v1/models").status_code == 200
    assert client.post(COMPLETIONS, json={"prompt": "a"}).status_code == 200
