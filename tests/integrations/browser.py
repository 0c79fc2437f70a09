import contextlib
import shutil

from playwright.sync_api import sync_playwright

QUIET = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
]


@contextlib.contextmanager
def opened(path):
    """The report in headless Chromium, offline. A script error or any request fails the test."""
    chromium = shutil.which("chromium")
    assert chromium, "these tests need chromium on PATH, such as Debian's package"
    problems = []
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=chromium, args=QUIET) as browser,
    ):
        page = browser.new_page(viewport={"width": 1400, "height": 900}, offline=True)
        page.on("pageerror", problems.append)
        page.on(
            "console", lambda message: message.type == "error" and problems.append(message.text)
        )
        page.on(
            "request",
            lambda request: request.url.startswith("http") and problems.append(request.url),
        )
        page.goto(path.as_uri())
        page.wait_for_selector("body[data-ready]", state="attached")
        yield page
    assert problems == []
