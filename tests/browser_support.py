"""A real Chromium that can reach nothing but loopback."""

import os
import shutil
from contextlib import asynccontextmanager

import pytest

FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
    "--disable-gpu",
    "--no-first-run",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1, EXCLUDE localhost",
]


@asynccontextmanager
async def chromium():
    found = filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome")))
    if not (program := next(found, None)):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs chromium on the PATH")
    from playwright.async_api import async_playwright

    async with (
        async_playwright() as driver,
        await driver.chromium.launch(executable_path=program, args=FLAGS) as browser,
    ):
        yield browser
