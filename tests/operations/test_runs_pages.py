"""The dashboard's runs and routes in a real browser, on both engines, and the API behind them."""

import contextlib
import json
import re
from urllib.parse import quote

import pytest
from playwright.sync_api import expect
from support import PATIENCE, until
from support.admin import start_with_admin
from support.browser import PHONE, chromium, fits, told, watched_page
from support.rabbit import Namespace
from support.runs import failed_ids, failure_of, wait_for_counts
from support.web import fetch

MARKUP = "<img src=x onerror=alert(1)><b>"
LONG = "customers/europe/" * 8
CODE = f"""
class W(mop.Worker):
    replicas = 2
    @mop.step(attempts=1)
    def load(self, payload):
        mark("load", id=mop.current_step().run_id)
        if not is_open("fixed"): raise OSError({MARKUP + "error"!r})
    @mop.step(attempts=2, backoff=0.01)
    def shaky(self, payload):
        if mop.current_step().attempt == 2: wait_for("second")
        raise ValueError(f"no luck {{mop.current_step().attempt}}")
    @mop.step(attempts=1)
    def invert(self, n):
        if n == 2: wait_for("parts")
        return 1 / n
    @mop.step
    def kinds(self, payload): return [type(one).__name__ for one in payload] + payload
"""
CONFIG = f"""
workers.w = {{ target = "app:W", settings.password = "correct-horse" }}
routes.one.steps = ["load"]
routes.echo.steps = [{{ step = "kinds", mode = "sync" }}]
routes.strict.steps = [{{ step = "invert", each = true }}]
routes.lenient.steps = [{{ step = "invert", each = true, tolerate = 1 }}]
routes.index.cron = "0 3 1 1 *"
routes.index.steps = [
  {{ route = "one", each = "files", tolerate = 5 }},
  {{ parallel = [
    "load",
    {{ name = "read", choose = "kind", cases = {{ "{MARKUP}" = "load", "*" = {{ split = {{ kinds = 9, one = 1 }} }} }} }},
  ] }},
]
"""


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture(params=["sqlite", "rabbitmq"])
def space(request):
    return Namespace(request.getfixturevalue("rabbit")) if request.param == "rabbitmq" else None


@pytest.fixture
def page(app, space, browser):
    start_with_admin(app, (space.config if space else "") + CONFIG, CODE, checks=0.3)
    root = f"http://127.0.0.1:{app.port}/"
    with watched_page(browser, root) as page:
        page.goto(f"{root}dashboard?token={app.token}")
        expect(page.get_by_role("heading", name="Routes")).to_be_visible()
        yield page


def visit(page, place):
    page.evaluate("place => location.hash = place", f"#/{place}")


def row(page, run_id):
    return page.locator("main .run").filter(has=page.get_by_role("link", name=run_id, exact=True))


def press(within, name):
    within.get_by_role("button", name=name, exact=True).click()


@contextlib.contextmanager
def keeping_still(page):
    places = "rows => rows.map(row => [row.querySelector('.id').textContent, row.offsetTop])"
    before = page.locator("main .run").evaluate_all(places)
    yield
    assert page.locator("main .run").evaluate_all(places) == before


def fits_a_phone(page):
    size = page.viewport_size
    page.set_viewport_size(PHONE)
    it_fits = fits(page, "aside, .id, .diagram")
    page.set_viewport_size(size)
    return it_fits


def test_all_300_failed_runs_are_found_and_dealt_with_and_no_row_moves(app, space, page):
    own = [f"{LONG}{n}" for n in range(280 if space else 300)]
    others = [f"run-{n}" for n in range(300 - len(own))]
    if space:
        space.add_failures(len(others), {"from": "elsewhere"})
    routes = app.client.routes
    routes.start_many("one", [1] * len(own), run_ids=own)
    until(lambda: len(failed_ids(app)) == 300)
    page.locator(".route", has_text="one").get_by_role("link", name="failed").first.click()
    expect(page.get_by_label("Route or step")).to_have_value("step load")
    expect(page.locator(".run")).to_have_count(50)
    page.get_by_label("Route or step").select_option(label="invert")
    expect(page.get_by_text("No run matches.")).to_be_visible()
    page.get_by_label("Route or step").select_option("")

    seen = []
    for first in range(1, 300, 50):
        if first > 1:
            page.get_by_role("link", name="Older").click()
        expect(page.locator(".range")).to_have_text(f"{first} to {first + 49} of 300")
        seen += page.locator(".run .id").all_text_contents()
    assert sorted(seen) == sorted(own + others)
    page.get_by_role("link", name="Newer").click()
    expect(page.locator(".range")).to_have_text("201 to 250 of 300")
    assert fits_a_phone(page)

    search = page.get_by_label("Search runs")
    if space:
        search.fill("run-7")
        expect(page.locator(".run")).to_have_count(1)
        row(page, "run-7").click()
        expect(page.locator("aside .value")).to_have_text('{"from": "elsewhere"}')
        press(page.locator("aside"), "Retry")
        expect(page.locator("aside .outcome")).to_contain_text("It is running again")
        page.keyboard.press("Escape")
    search.fill(f"{LONG}1")
    expect(page.locator(".run .id").first).to_have_text(f"{LONG}1")
    expect(search).to_be_focused()
    expect(page.get_by_role("button", name="Retry all")).to_have_count(0)
    search.fill("in a payload")
    expect(page.get_by_text("Only ids and errors are searched")).to_be_visible()
    search.fill("")
    expect(page.locator(".run .id")).to_have_text(seen[:50])

    first, second, third = seen[:3]
    with keeping_still(page):
        row(page, first).get_by_role("button", name="Retry").dblclick()
        expect(row(page, first).locator(".state")).to_have_text("failed again")
        expect(page.locator(".notice", has_text=f"Retrying {first}")).to_have_count(0)
        assert [mark["id"] for mark in app.marks("load")[len(own) :]] == [first]
        press(row(page, second), "Discard")
        press(page.get_by_role("dialog"), "Discard it")
        expect(row(page, second).locator(".state")).to_have_text("discarded")
        expect(row(page, second).locator(".when")).to_be_empty()
        expect(page.locator(".range")).to_have_text("1 to 50, 1 no longer failed")
        # One goes and one comes, so that no count changes.
        assert app.cli("routes", "discard", third).returncode == 0
        failure_of(routes.start("one", 1, run_id=MARKUP))
        expect(row(page, third).locator(".state")).to_have_text("gone")
        expect(page.locator(".news")).to_have_text("Show 1 new")
    page.locator(".news").click()
    expect(page.locator(".run .id").first).to_have_text(MARKUP)
    expect(page.locator(".run .error").first).to_contain_text(MARKUP + "error")
    assert page.locator("img").count() == 1, "only the logo"

    count = 299 - bool(space)
    app.open("fixed")
    press(page, f"Retry all {count}")
    expect(page.get_by_role("dialog")).to_contain_text(f"Retry {count} failed runs?")
    press(page, "Go back")
    assert len(failed_ids(app)) == count
    with keeping_still(page):
        press(page, f"Retry all {count}")
        press(page, f"Retry {count} runs")
        told(page, f"Retrying {count} runs")
        expect(page.locator(".run .state")).to_have_text(["done"] * 50)
    press(page, "Update the list")
    expect(page.get_by_text("No run has failed.")).to_be_visible()


def test_a_run_is_started_followed_explained_and_cancelled(app, space, page):
    routes, panel = app.client.routes, page.locator("aside")
    index = page.locator(".route", has_text="index")
    expect(index.locator(".schedule")).to_contain_text("0 3 1 1 *next in")
    expect(index.locator(".sub.each")).to_contain_text("onefor each of files · tolerates 5load")
    expect(index.locator(".kind")).to_have_text(["parallel", "choose by kindas read", "split"])
    expect(index.locator(".shape .shape .case")).to_have_text([MARKUP, "*", "90%", "10%"])
    assert fits_a_phone(page)

    page.get_by_role("link", name="Start echo").click()
    panel.get_by_label("Payload").fill("[1.0,")
    press(panel, "Start")
    told(page, "the payload is not JSON")
    panel.get_by_label("Payload").fill(f'[1.0,\n{2**60 + 1}, "correct-horse"]')
    panel.get_by_role("button", name="Start").dblclick()
    expect(panel.locator(".outcome")).to_contain_text("Done after")
    expect(panel.locator(".value")).to_have_text(f'["float", "int", "str", 1.0, {2**60 + 1}, "***"]')
    assert len(json.loads(app.cli("routes", "list", "--json").stdout)["runs"]) == 1
    expect(page.locator(".step", has_text="kinds").first).to_contain_text(re.compile(r"\d/(min|s) · .*s"))

    size = 2**20 * (2 if space else 9)
    routes.start("shaky", {"image": bytes(size), "token": "abcdef"}, run_id=LONG)
    visit(page, f"runs?run={quote(LONG)}")
    expect(panel.locator(".outcome")).to_have_text(re.compile(r"At shaky, attempt 2 of 2, on w\.\d\."))
    expect(row(page, LONG)).to_contain_text("ValueError: no luck 1")
    expect(panel.locator(".culprit")).to_contain_text('in shakyraise ValueError(f"no luck')
    panel.locator(".attempt summary").click()
    app.open("second")
    expect(panel.locator(".outcome")).to_have_text("Failed at shaky, after 2 attempts.")
    expect(panel.locator(".attempt summary p")).to_have_text(
        ["ValueError: no luck 1", "ValueError: no luck 2"]
    )
    expect(panel.locator(".attempt mark").first).to_be_visible()
    expect(panel.locator(".value")).to_have_text(f'{{"image": ({size:,} bytes), "token": "***"}}')
    assert fits_a_phone(page)
    press(panel, "Discard")
    press(page, "Discard it")
    expect(panel.locator(".outcome")).to_have_text("It was discarded.")

    routes.start("strict", [1, 0, 4, 2], run_id="wide")
    visit(page, "runs?run=wide")
    expect(panel.locator(".progress")).to_contain_text("3 of 4 parts ended")
    expect(panel.get_by_role("progressbar")).to_have_attribute("aria-valuenow", "3")
    app.open("parts")
    expect(panel.locator(".progress")).to_contain_text("4 of 4 parts ended, 1 failed")
    expect(panel.locator(".attempt").first).to_contain_text("invert[1], attempt 1ZeroDivisionError")
    if not space:
        panel.get_by_role("link", name="invert[1]").click()
        expect(panel.locator(".outcome")).to_contain_text("It is retried with its run.")
        expect(panel.get_by_role("button")).to_have_count(0)

    assert routes.start("lenient", [1, 0], run_id="easy").wait(PATIENCE) == [1, None]
    wait_for_counts(app, invert=(0, 0, 2))
    visit(page, "")
    card = page.locator("a.finding", has_text="failed runs").filter(has_text="invert")
    expect(card).not_to_contain_text("mop routes")
    card.click()
    expect(page.get_by_label("Route or step")).to_have_value("step invert")
    expect(page.locator("main .run")).to_have_count(2)
    visit(page, "runs?status=failed")
    expect(row(page, "easy@@invert[1]").get_by_role("button")).to_have_text(["Discard"])
    expect(page.get_by_role("button", name="Retry all")).to_have_text("Retry all 1")
    press(page, "Discard 1 tolerated")
    press(page, "Discard them")
    told(page, "Discarded 1 tolerated part")

    press(page, "Start a run")
    panel.get_by_label("Id").fill("later")
    panel.get_by_label("Delay").fill("2h")
    press(panel, "Start")
    expect(panel.locator(".outcome")).to_contain_text("Held for another")
    press(panel, "Cancel")
    press(page, "Cancel the run")
    expect(panel.locator(".outcome")).to_contain_text("Cancelled")
    assert routes.get("later").status() == "cancelled"
    visit(page, "runs?run=nothing")
    expect(panel.locator(".outcome")).to_have_text("There is no such run.")


def test_the_api_pages_across_stretches_of_rows_and_refuses_bad_input(app):
    def get(path, body=None):
        return fetch(
            app.port, path, "GET" if body is None else "POST", body, authorization=f"Bearer {app.token}"
        )

    def listed(query):
        ids, cursor = [], ""
        while cursor is not None:
            page = get(f"/admin/runs?{query}&cursor={cursor}").json
            ids, cursor = ids + [run["id"] for run in page["runs"]], page["cursor"]
        return ids

    start_with_admin(app, CONFIG, CODE, checks=0.3)
    routes, ids = app.client.routes, [f"n{n}" for n in range(5200)]
    routes.start_many("kinds", [bytes(3 * 2**20)] * 3, run_ids=["a", "b", "c"], delay="1h")
    routes.start_many("one", [1] * len(ids), run_ids=ids, delay="1h")
    assert listed("limit=1000") == [*ids[::-1], "c", "b", "a"]
    assert listed("route=kinds") == listed("step=kinds") == ["c", "b", "a"]
    assert listed("search=n51") == ["n51", *ids[:5099:-1], *ids[519:509:-1]]
    page = get("/admin/runs", {"status": "failed", "followed": ["c", "none", "n7", "a", "b"]}).json
    assert (sorted(run["id"] for run in page["followed"]), page["runs"]) == (["a", "b", "c", "n7"], [])
    assert get("/admin/runs/outline?id=a").json == {"is_result": False, "text": "(3,145,728 bytes)"}
    for path, body, status in [
        *(
            (f"/admin/runs?{it}", None, 400)
            for it in ("limit=0", "limit=x", "cursor=7", "status=no", "stat=x")
        ),
        ("/admin/runs", {"followed": "a"}, 400),
        ("/admin/runs", {"followed": ["a"] * 1001}, 400),
        ("/admin/runs", {"search": "\udcff", "followed": ["\udcff"]}, 200),
        ("/admin/runs/retry", {"id": "\udcff"}, 404),
        ("/admin/runs/one", {"id": "\udcff"}, 404),
        ("/admin/runs/one", {"id": 7}, 400),
        ("/admin/runs/outline?id=none", None, 404),
        ("/admin/runs/start", {}, 400),
        ("/admin/runs/start", {"route": "none"}, 404),
        ("/admin/runs/start", {"route": "one", "delay": "soon"}, 400),
    ]:
        assert get(path, body).status == status, (path, body)
    assert not app.status()["state_dir"]["problem"]
    run_id = get("/api/routes/echo", {"payload": [0.5]}).json["id"]
    assert get(f"/api/runs?id={run_id}").json["result"] == ["float", 0.5]
