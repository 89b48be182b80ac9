import socket

import pytest

from trifocal_router.intake.media import fetch


@pytest.fixture
def url_of_a_host_that_is_down(monkeypatch):
    """Return a URL that may be fetched in this process, at a port of the test's own that refuses connections."""
    monkeypatch.setattr(fetch, "is_public", lambda address: address == "127.0.0.1")
    monkeypatch.setattr(fetch, "_RETRY_WAITS", (0.001,))
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{closed.getsockname()[1]}/a.png"
