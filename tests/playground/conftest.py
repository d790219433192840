"""The cascade stays up for all of these tests. Any other server is its module's own, which bounds memory."""

from contextlib import ExitStack

import numpy as np
import pytest
from playwright.sync_api import sync_playwright

from tests.playground.browser import Site, opened
from tests.support import servers

SILENCE = np.zeros(100, np.int16)


@pytest.fixture(scope="package")
def two_voices(tmp_path_factory):
    """The cascade, with trained weights, a woman's voice and a man's."""
    voices = "en_US-ljspeech-medium,en_US-john-medium"
    with servers.built(tmp_path_factory.mktemp("models"), piper_voices=voices) as running:
        yield running


@pytest.fixture(scope="package")
def playwright():
    with sync_playwright() as running:
        yield running


@pytest.fixture
def site():
    with Site() as address:
        yield address


@pytest.fixture
def visit(playwright, site, tmp_path):
    """Starts a gateway on a server, and opens its page."""
    with ExitStack() as stack:

        def begin(server, tab=None, microphone=SILENCE, **options):
            site.start(server, **options)
            user = stack.enter_context(opened(playwright, site, tmp_path, microphone))
            if tab:
                user.go(tab)
            return user

        yield begin
