import itertools
import shutil

import pytest

from tests.cli.command import invoke


@pytest.fixture(scope="module")
def browser():
    sync_api = pytest.importorskip("playwright.sync_api")
    if not (program := next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)):
        pytest.skip("needs Chromium")
    with sync_api.sync_playwright() as playwright:
        # No name resolves, so that the browser's own services reach nothing either.
        yield playwright.chromium.launch(executable_path=program, args=["--host-resolver-rules=MAP * ~NOTFOUND"])


@pytest.fixture
def open_report(browser, tmp_path):
    """Opens the page for a folder of traces. A script error, or a request for anything else, fails the test."""
    problems, contexts = [], []
    files = (tmp_path / f"report{number}.html" for number in itertools.count())

    def open_page(folder, **options):
        file = next(files)
        assert invoke("analyze", folder, "--html", file).exit_code in (0, 1)
        contexts.append(browser.new_context(**{"viewport": {"width": 1280, "height": 900}} | options))
        page = contexts[-1].new_page()
        page.on("pageerror", problems.append)
        page.on("console", lambda message: problems.append(message.text))
        page.on("request", lambda request: request.url == file.as_uri() or problems.append(request.url))
        page.goto(file.as_uri())
        page.size = file.stat().st_size
        return page

    yield open_page
    for context in contexts:
        context.close()
    assert problems == []
