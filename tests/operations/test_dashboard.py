"""The dashboard in a real browser. Its runs and routes are in test_runs_pages.py."""

import contextlib
import json
import re
import signal
import subprocess
from datetime import datetime, timedelta

import psutil
import pytest
from playwright.sync_api import expect
from support import PATIENCE, alive, free_port, need_namespaces, need_program, until
from support.admin import start_with_admin
from support.app import MOP
from support.browser import PHONE, chromium, fits, told, watched_page

MARKUP = "<img src=x onerror=alert(1)><b>"
DATED = re.compile(r"\d+ [A-Z][a-z]{2} \d\d:\d\d:\d\d")
CODE = f"""
import dataclasses, enum
@dataclasses.dataclass
class Item:
    count: int
class Size(enum.Enum):
    SMALL, LARGE = "s", "l"
class W(mop.Worker):
    interval, stop_timeout = 0.05, 0.3
    def do_work(self):
        if is_open("freeze") and once("frozen"):
            sleep_holding_the_gil(600)
        if is_open("chatter"): print("line", time.time())
        if is_open("spin"):
            mark("spinning")
            while is_open("spin"): sum(range(10**6))
            wait_for("rest")
    def initialize(self):
        print({MARKUP + "log"!r})
        if is_open("freeze"): wait_for("thaw")
    def get_stats(self): return {{{MARKUP + "key"!r}: {MARKUP + "value"!r}}}
    @mop.action
    def quote(self, sku: str, quantity: int = 1, rush: bool = False, size: Size = Size.SMALL,
              note: str | None = "none", tags: tuple[str, ...] = ("a",)):
        {MARKUP + "help"!r}
        mark("quote")
        return [sku, quantity * 2, rush, size.name, note, tags]
    @mop.action
    def pack(self, box: Item | None = None, items: list[Item] = (), sizes: list[int] = ()): pass
    @mop.action
    def slow(self, timeout: int = 1): wait_for("answer"); return {MARKUP + "result"!r}
class Picky(mop.Worker):
    def is_healthy(self): return not (is_open("sick") and self.replica >= 6)
def nightly():
    mark("nightly")
    if is_open("fail"): raise OSError({MARKUP + "error"!r})
def tick():
    if is_open("tick") and once("tick"): raise OSError("one slot")
"""


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def pages(browser):
    with contextlib.ExitStack() as stack:
        yield lambda root, **options: stack.enter_context(watched_page(browser, root, **options))


@pytest.fixture
def sign_in(app, pages):
    def sign_in(config, command=MOP, **options):
        start_with_admin(app, config, CODE, checks=0.3, command=command)
        root = f"http://127.0.0.1:{app.port}/"
        page = pages(root, **options)
        page.goto(f"{root}dashboard?token={app.token}")
        expect(page.get_by_role("heading", name="Workers")).to_be_visible()
        return page

    return sign_in


def press(page, name):
    page.get_by_role("button", name=name, exact=True).last.click()


def after_a_refresh(page):
    for _ in range(2):
        with page.expect_response("**/admin/workers"):
            pass


def test_nothing_stale_passes_for_live_through_a_hang_a_freeze_a_kill_and_the_same_pid(app, sign_in):
    need_namespaces()
    container = ["unshare", "--pid", "--fork", "--mount-proc", "--kill-child", *MOP]
    try:
        page = sign_in('workers.w.target = "app:W"', container, viewport=PHONE)
        verdict, panel, banner = page.locator(".verdict"), page.locator("aside"), page.locator(".banner")
        page.get_by_role("link", name="w.0").click()
        press(page, "Live stacks")
        heading = panel.get_by_role("heading", name=f"Replica 0, pid {app.worker('w')['pid']}, at")
        expect(heading).to_contain_text(DATED)
        expect(panel).to_contain_text("Main thread")

        app.open("freeze")
        expect(panel.locator(".finding")).to_contain_text("3 missed heartbeats")
        expect(panel.locator(".finding .culprit")).to_contain_text("usleep")
        expect(verdict).to_have_text("1 problem needs attention")
        app.open("thaw")
        expect(verdict).to_have_text("All is well")
        expect(panel).to_contain_text("That process has ended.")
        expect(panel.locator(".timeline .restart")).to_have_count(1)
        expect(page.locator("main .entry")).to_contain_text("restart: unresponsive")

        [parent], given_up = psutil.Process(app.process.pid).children(), []
        page.on("requestfailed", lambda request: given_up.append(request.url))
        parent.send_signal(signal.SIGSTOP)
        expect(banner).to_contain_text("MOP is not answering.")
        assert not given_up, "it says so without waiting for a request to time out"
        parent.send_signal(signal.SIGCONT)
        expect(banner).to_have_count(0)

        page.route("**/trigger*", lambda route: route.abort())
        press(page, "Run now")
        told(page, "MOP did not answer, so this may or may not have happened.")
        expect(page.locator(".notice.warn")).to_have_count(1)
        app.kill()
        expect(banner).to_contain_text(re.compile(DATED.pattern + " UTC"))
        banner.click()  # which it could not be, under the panel
        expect(panel.locator("section").first).to_have_css("filter", "grayscale(1)")
        expect(page.get_by_role("button", name="Restart")).to_have_attribute("aria-disabled", "true")

        until(lambda: not alive(parent.pid))
        app.start(command=container)
        assert app.status()["pid"] == 1
        expect(banner).to_have_count(0)
        assert panel.locator(".timeline .restart").count() == 0
        assert "That process has ended." not in panel.inner_text()
        restart = panel.locator(".entry", has_text="restart: unresponsive")
        expect(restart.locator("time")).to_have_text(DATED)
        restart.locator("summary").click()
        expect(restart.locator("mark")).to_contain_text("usleep")
        page.get_by_role("link", name="Close").click()
        kill = page.locator("section", has_text="Recent restarts").locator(".entry", has_text="MOPkilled")
        expect(kill).to_contain_text(re.compile(f"between {DATED.pattern} and .*had been up for"))
        page.get_by_role("link", name="History", exact=True).click()
        page.get_by_role("link", name="MOP itself").click()
        expect(page.locator(".entry .tag")).to_have_text(["started", "killed", "started"])
        assert fits(page, "aside, .name")
    finally:
        if app.process.poll() is None:
            for process in psutil.Process(app.process.pid).children():
                process.send_signal(signal.SIGCONT)
                process.terminate()  # unshare does not pass a signal on
            app.wait()


def test_each_button_acts_once_says_how_it_went_and_keeps_the_focus(app, sign_in):
    page = sign_in(
        """workers.w.target = "app:W"
workers.nightly = { target = "app:nightly", cron = "0 0 1 1 *" }
workers.migrate = { target = "app:nightly", once = true }
workers.tick = { target = "app:tick", cron = "* * * * * *" }"""
    )
    panel = page.locator("aside")

    def row(name):
        return page.locator("tbody tr", has_text=name)

    row("nightly").locator(".condition").click()
    expect(panel).to_be_focused()
    page.get_by_role("button", name="Run now").dblclick(delay=150)
    told(page, "nightly ran a cycle in")
    after_a_refresh(page)
    assert len(app.marks("nightly", "nightly")) == 1
    app.open("fail")
    press(page, "Run now")
    told(page, f"nightly: the cycle raised OSError: {MARKUP}error")
    press(page, "Restart")
    told(page, "Restarted nightly")
    expect(page.get_by_role("button", name="Restart", exact=True)).to_be_focused()

    press(page, "Stop")
    page.keyboard.press("Escape")
    expect(page.get_by_role("dialog")).to_have_count(0)
    expect(page.get_by_role("button", name="Stop")).to_be_focused()
    assert app.worker("nightly")["state"] == "running"
    page.get_by_role("button", name="Stop").dblclick()
    expect(page.get_by_role("dialog")).to_contain_text("Stop nightly?It has 1 replica")
    expect(page.get_by_role("dialog")).to_contain_text("or MOP restarts")
    press(page, "Stop")
    told(page, "Stopped nightly")
    expect(row("nightly")).to_contain_text("stopped")
    press(page, "Start")
    told(page, "Started nightly")
    panel.get_by_label("Replicas").fill("0")
    press(page, "Scale")
    press(page, "Scale to 0")
    expect(row("nightly")).to_contain_text("no replicas")
    panel.get_by_label("Replicas").fill("2")
    press(page, "Scale")
    told(page, "Scaled nightly to 2 replicas")
    assert len(app.replicas("nightly")) == 2
    expect(panel.get_by_label("Replicas")).to_have_value("2")
    page.keyboard.press("Escape")

    expect(row("migrate")).to_contain_text("completed")
    row("migrate").get_by_role("link").press("Enter")
    press(page, "Run now")
    told(page, "migrate.0 failed")
    assert "\n" not in page.get_by_role("alert").last.inner_text()
    expect(page.locator(".notice").last.get_by_role("link", name="Show")).to_be_visible()
    expect(row("migrate")).to_contain_text("failed")
    expect(panel.locator(".entry .tag", has_text="job")).to_have_text(["job failed", "job succeeded"])
    expect(panel.locator(".entry")).to_have_count(2)
    page.keyboard.press("Escape")
    expect(row("migrate").get_by_role("link")).to_be_focused()

    app.wait_for_worker("tick", lambda it: it["calls"]["cycle"]["count"])
    app.open("tick")  # only now, since the page shows just the latest slots
    row("tick").get_by_role("link").click()
    expect(panel.locator(".slots .bad")).to_have_attribute("title", re.compile("failed"))
    expect(panel.locator(".slots .good").first).to_have_attribute("title", DATED)
    record = panel.locator("details.entry", has_text="slot failed")
    record.locator("summary").click()
    app.client.restart("tick")
    expect(panel).to_contain_text("restart: requested")
    expect(record.locator(".stack")).to_be_visible()

    app.open("spin")
    page.get_by_role("link", name="w.0").click()
    app.wait_for_marks("spinning")
    press(page, "Live stacks")
    expect(panel.locator("mark")).to_contain_text("is_open")  # the loop, or the function that it calls
    press(page, "Flame graph")
    expect(panel.locator(".hot li").first).to_contain_text("sum(range(10**6))")
    app.close("spin")
    press(page, "Run now")
    expect(page.get_by_role("button", name="Waiting its turn")).to_be_visible()
    expect(row("w.0").locator(".now.slow")).to_contain_text("usually")
    app.open("rest")
    told(page, "w ran a cycle in")
    expect(panel.get_by_role("img", name="Flame graph")).to_contain_text("do_work")
    page.keyboard.press("Escape")

    config = app.config.read_text()
    for addition, outcome in [
        ("\nwrokers = 1", "Could not reload"),
        ('\nworkers.new.target = "app:W"', "added new"),
    ]:
        app.config.write_text(config + addition)
        press(page, "Reload config")
        press(page, "Reload")
        told(page, outcome)
    assert page.locator("img").count() == 1, "only the logo"


def test_forms_send_what_was_meant_the_log_waits_for_its_reader_and_markup_is_text(app, sign_in):
    name = MARKUP + "#%&"
    page = sign_in(f'name = "{MARKUP}app"\nworkers."{name}".target = "app:W"')
    page.get_by_role("link", name=name + ".0").click()
    form, slow = page.get_by_role("form", name="quote"), page.get_by_role("form", name="slow")

    def gives(result):
        form.get_by_role("button", name="Call").dblclick()
        expect(form.locator(".outcome:not(.outdated) .result")).to_have_text(json.dumps(result, indent=2))

    for field in ("quantity", "note", "tags"):
        form.get_by_label(field).fill(form.get_by_label(field).get_attribute("placeholder"))
    form.get_by_label("sku").fill("007")
    gives(["007", 2, False, "SMALL", "none", ["a"]])
    expect(form.get_by_label("size").locator("option")).to_have_text(["s (default)", "s", "l"])
    form.get_by_label("size").select_option("l")
    form.get_by_label("rush").select_option("true")
    form.get_by_label("quantity").fill(str(2**60 + 1))
    form.get_by_label("sku").press("Shift+Enter")
    page.keyboard.type("8")
    form.get_by_role("button", name="null").click()
    gives(["007\n8", 2**61 + 2, True, "LARGE", None, ["a"]])
    form.get_by_role("button", name="empty").first.click()
    form.get_by_role("button", name="null").click()
    form.get_by_label("note").fill("null")
    gives(["", 2**61 + 2, True, "LARGE", "null", ["a"]])
    form.get_by_label("quantity").fill("many")
    page.keyboard.press("Enter")
    expect(form.locator(".result")).to_contain_text("quantity must be a whole number.")
    expect(form.get_by_label("quantity")).to_have_attribute("aria-invalid", "true")
    assert len(app.marks("quote")) == 3
    form.get_by_label("quantity").fill("4")
    # Both in one turn of the page, since a busy machine could part two presses by any time.
    heard = form.get_by_label("quantity").evaluate(
        """(field) => {
        let heard = 0;
        field.form.addEventListener("click", () => heard++, true);
        for (const _ of [1, 2]) field.dispatchEvent(new KeyboardEvent("keydown", { key: "Enter", bubbles: true }));
        return heard;
    }"""
    )
    expect(form.locator(".outcome:not(.outdated) .result.good")).to_be_visible()
    assert (heard, len(app.marks("quote"))) == (1, 4)
    expect(form.locator("[aria-invalid]")).to_have_count(0)

    # The page finds the field at fault in the wording of the worker's error.
    pack = page.get_by_role("form", name="pack")
    for field, typed, said in [
        ("box", '{"count": "x"}', "box.count: Expected `int`"),
        ("items", '[{"count": "x"}]', "items[0].count: Expected `int`"),
        ("sizes", '[1, "x"]', "sizes: Expected `int`, got `str` - at `$[1]`"),
    ]:
        pack.get_by_label(field).fill(typed)
        page.keyboard.press("Enter")
        expect(pack.locator(".result")).to_have_text(re.compile("^" + re.escape(said)))
        expect(pack.get_by_label(field)).to_have_attribute("aria-invalid", "true")
        pack.get_by_label(field).fill("")

    slow.get_by_label("Wait up to").fill("soon")
    page.keyboard.press("Enter")
    expect(slow.locator(".result")).to_contain_text("'soon' is no duration")
    expect(slow.locator("[aria-invalid]")).to_have_count(0)  # its parameter `timeout` is not to blame
    slow.get_by_label("Wait up to").fill("")
    slow.get_by_role("button", name="Call").click()
    page.keyboard.press("Escape")
    expect(page.locator("aside")).to_have_count(0)
    app.open("answer")
    told(page, f"{name}.slow returned")
    page.get_by_role("link", name="Show").click()
    expect(form.get_by_label("quantity")).to_have_value("4")
    for kind in ("app", "log", "key", "value", "help", "result"):
        expect(page.locator("body")).to_contain_text(MARKUP + kind)
    assert page.locator("img").count() == 1, "only the logo"

    app.open("chatter")
    log = page.locator(".log.live")
    expect(log.locator("span").nth(30)).to_be_attached()
    for read in (lambda: log.evaluate("(it) => (it.scrollTop = -60)"), log.locator("span").last.select_text):
        read()
        expect(page.get_by_text("Paused while you read")).to_be_visible()
        seen = "(it) => [it.innerText, it.scrollTop, String(getSelection())]"
        before = log.evaluate(seen)
        after_a_refresh(page)
        assert log.evaluate(seen) == before
        press(page, "Follow")
        expect(log.locator("span").last).not_to_have_text(before[0].splitlines()[-1])

    app.close("answer")
    slow.get_by_label("Wait up to").fill("50ms")
    slow.get_by_role("button", name="Call").click()
    expect(slow.locator(".result")).to_contain_text("within 0.05 s")
    expect(slow.locator(".result.warn")).to_contain_text("It may have run")
    expect(slow.locator("h4")).to_contain_text("had no answer")
    app.open("answer")


def test_on_a_phone_nothing_wrong_is_hidden_or_cut_and_an_undone_edit_clears(app, sign_in):
    (app.folder / "scripts").mkdir()
    (script := app.folder / "scripts/fee.py").write_text(good := "def calculate(context): return 1")
    name = "reconcile_customer_invoices_with_the_ledger_eu"
    page = sign_in(
        f'health.threshold = 1000\nscripts.reload_interval = 0.1\nworkers.{name} = {{ target = "app:Picky", replicas = 8 }}',
        viewport=PHONE,
        color_scheme="dark",
    )
    expect(page.locator(".script")).to_contain_text("version 1")
    page.get_by_label("Filter workers").press_sequentially("ledger")
    app.open("sick")
    script.write_text(f"raise OSError({MARKUP!r})")
    for place in (".script", ".findings"):
        expect(page.locator(place)).to_contain_text(f"scripts/fee.py, line 1: OSError: {MARKUP}")
    expect(page.locator("tbody .name")).to_have_text([f"{name}.{n}" for n in (6, 7, 0, 1, 2, 3, 4, 5)])
    expect(page.locator(".verdict")).to_have_text("3 problems need attention")
    assert len(app.status()["problems"]) == 3
    expect(page.get_by_label("Filter workers")).to_be_focused()
    assert fits(page, "aside, .name")
    script.write_text(good)
    expect(page.locator("main")).not_to_contain_text("OSError")
    page.locator(".finding", has_text="and 1 more").click()
    expect(page.locator(".replica:visible strong")).to_have_text([f"Replica {n}" for n in (6, 7, 0, 1)])
    assert fits(page, "aside, .name")


@contextlib.contextmanager
def nginx(folder, ports, upstream):
    """Its barest form, which tells the server behind it nothing of the host, the prefix or TLS.

    It asks for a password of its own, and logs the headers that could carry a secret.
    """
    folder.mkdir()
    certify = (
        "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test -keyout key -out cert"
    )
    subprocess.run([need_program("openssl"), *certify.split()], cwd=folder, check=True, capture_output=True)
    temporary = " ".join(
        f"{it}_temp_path {it};" for it in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    )
    (folder / "users").write_text("ops:{PLAIN}secret")
    (folder / "nginx.conf").write_text(
        f"""daemon off; master_process off; pid nginx.pid; events {{}}
http {{ {temporary}
  log_format sent '$server_port $request_uri [$http_referer] [$http_cookie] [$http_x_mop_access_key]';
  access_log sent.log sent;
  server {{
    listen 127.0.0.1:{ports[0]} ssl; listen 127.0.0.1:{ports[1]} ssl; ssl_certificate cert; ssl_certificate_key key;
    location /ops/mop/ {{ proxy_pass http://127.0.0.1:{upstream}/; auth_basic ops; auth_basic_user_file users; }}
    location /ops/mop/other {{ default_type text/html; return 200 "another server"; }}
  }}
}}"""
    )
    with subprocess.Popen(
        [need_program("nginx"), "-p", folder, "-c", "nginx.conf", "-e", "stderr"]
    ) as server:
        try:
            until((folder / "nginx.pid").exists, "nginx")
            yield
        finally:
            server.terminate()
            server.wait(PATIENCE)


def test_behind_tls_and_a_prefix_it_signs_in_and_shows_every_instance(
    app, make_app, pages, redis_server, tmp_path
):
    admin, port, other_port = free_port(), free_port(), free_port()
    config = f'name = "shop"\nbus.url = "{redis_server.url}"\nhealth.threshold = 1000\n'
    other = make_app("other").write(
        config + 'workers.p = { target = "app:Picky", replicas = 7 }', CODE, checks=0.3
    )
    other.launch().open("sick")
    app.start(config + f'admin.listen = "127.0.0.1:{admin}"\nworkers.w.target = "app:W"', CODE, checks=0.3)
    root, address = f"https://127.0.0.1:{port}/ops/mop/", app.cli("dashboard").stdout.strip()
    token, password = address.partition("=")[2], {"username": "ops", "password": "secret"}
    page = pages("https://127.0.0.1:", ignore_https_errors=True, http_credentials=password)

    with nginx(tmp_path / "nginx", (port, other_port), admin):
        for path in ("", "admin/workers", "dashboard/"):
            visit = page.request.get(root + path, headers={"accept": "text/html"})
            assert (visit.status, visit.url) == (200, root + "dashboard")
        page.goto(root + "dashboard#/?worker=w")
        expect(page.get_by_label("token")).to_be_focused()
        expect(page.locator("form")).to_have_css("display", "grid")
        page.get_by_label("token").fill("wrong")
        press(page, "Sign in")
        told(page, "That is not the token.")
        page.get_by_label("token").fill(f" {address} ")
        press(page, "Sign in")
        press(page, "Restart")
        told(page, "Restarted w")
        assert token not in page.evaluate("JSON.stringify(localStorage)")

        page.evaluate("localStorage.clear()")
        expect(page.locator(".banner")).to_contain_text("You are signed out.")
        press(page, "Sign in")
        expect(page.get_by_label("token")).to_be_visible()
        for days, query in [(0, f"?token={token}"), (29, "?token=wrong"), (58, "")]:
            page.clock.set_fixed_time(datetime.now() + timedelta(days))
            page.goto(f"{root}dashboard{query}")
            expect(page.get_by_role("heading", name="Workers")).to_be_visible()
            assert page.url == root + "dashboard"

        page.get_by_role("link", name="Instances").click()
        expect(page.locator(".instance")).to_have_count(2)
        expect(page.locator(".instance").last.locator(".finding")).to_contain_text("p.6")
        expect(page.locator(".verdict")).to_have_text("1 of 2 instances needs attention")
        other.kill()
        expect(page.locator(".instance")).to_have_count(1)

        page.goto(f"https://127.0.0.1:{other_port}/ops/mop/other")
        assert (page.evaluate("localStorage.length"), page.context.cookies()) == (0, [])
        page.set_content(
            f'<form method="post" action="{root}admin/workers/w/stop"><button>Go</button></form>'
        )
        with page.expect_response("**/stop") as refusal:
            press(page, "Go")
        assert (refusal.value.status, app.worker("w")["state"]) == (403, "running")

        page.clock.set_fixed_time(datetime.now() + timedelta(58 + 31))
        page.goto(root + "dashboard")
        expect(page.get_by_label("token")).to_be_visible()
    sent = (tmp_path / "nginx/sent.log").read_text().splitlines()
    assert f"{other_port} /ops/mop/other [-] [-] [-]" in sent
    assert {line.split()[1] for line in sent if token in line} == {f"/ops/mop/dashboard?token={token}"}
    assert token not in app.text
