"""Chromium, and pages of the dashboard that fail the test if they raise or reach anywhere else."""

import contextlib

from playwright.sync_api import expect, sync_playwright

from support import PATIENCE, need_program

PHONE = {"width": 390, "height": 800}
_QUIET = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
    "--no-first-run",
]
expect.set_options(timeout=PATIENCE * 1000)


@contextlib.contextmanager
def chromium():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=need_program("chromium"), args=_QUIET)


@contextlib.contextmanager
def watched_page(browser, root, **options):
    """It may ask for nothing outside `root`."""
    faults = []
    with browser.new_context(**options) as context:
        page = context.new_page()
        page.on("pageerror", lambda error: faults.append(error))
        page.on("dialog", lambda dialog: faults.append(dialog.message))
        page.on("request", lambda request: request.url.startswith(root) or faults.append(request.url))
        yield page
    assert faults == []


def told(page, text):
    expect(page.get_by_role("alert").last).to_contain_text(text)


def fits(page, selector):
    """Whether neither the page nor any of these elements scrolls sideways."""
    return page.evaluate(
        """(selector) => document.documentElement.scrollWidth <= innerWidth &&
        [...document.querySelectorAll(selector)].every((it) => it.scrollWidth <= it.clientWidth)""",
        selector,
    )
