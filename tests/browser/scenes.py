"""What a user does in the dashboard. tests/e2e/browser.rs names a scene, and has set its coordinator up."""

import csv
import io
import os
import re
import signal
import sys
import urllib.request
from pathlib import Path

from playwright.sync_api import expect
from stage import apply, berth, berth_json, look, stage, submit, until_file

SECTIONS = ["Overview", "Runs", "Fleets", "Services", "Volumes", "Offers", "Usage", "Events", "Members", "Tokens"]
HOSTILE = """<img src=x onerror=alert(1)></pre></div><script>alert(2)</script>"'`<b>`"""


def section(page, name):
    page.get_by_role("navigation", name="Sections").get_by_role("link", name=name).click()
    expect(page.locator("h1")).to_contain_text(name)


def download(page, label):
    with page.expect_download() as fetched:
        page.get_by_role("link", name=label).click()
    return Path(fetched.value.path()).read_bytes()


def press(page, label):
    """With the keyboard alone."""
    expect(page.get_by_text(label, exact=True).first).to_be_visible()
    for _ in range(80):
        if page.evaluate("document.activeElement.textContent") == label:
            return page.keyboard.press("Enter")
        page.keyboard.press("Tab")
    raise AssertionError(f"Tab does not reach {label}")


def a_run_goes_from_queued_to_done_with_its_log_streaming(stage):
    page = stage.admin()
    submit("first", until_file("free"), "--gpu", "2")
    steps = [
        r"printf '\033[1;31mred\033[0m plain\n10%%|#  |'",
        until_file("more"),
        r"printf '\r100%%|###|\nouter 1\ninner 1\n\033[2Aouter 2\n\033[2Kin\033[3'; sleep 0.3; printf '2m2 \xc3'; sleep 0.3",
        r"printf '\xa9\n'",
        until_file("end"),
    ]
    submit("second", "; ".join(steps), "--gpu", "1")
    expect(page.locator("#queue li")).to_contain_text(re.compile("second.*waiting for.*GPU"))
    expect(page.locator("#hosts a.tile", has_text="first")).to_have_count(2)
    page.locator("#queue").get_by_role("link", name="second").click()
    expect(page.locator("h1")).to_contain_text("queued")
    expect(page.locator("#why")).to_contain_text("number 1 in the queue")
    page.evaluate("window.isTheSamePage = true")
    page.get_by_role("searchbox").fill("half typed")

    lines = page.locator(".terminal div div")
    Path("free").touch()
    expect(lines).to_have_text(["red plain", "10%|#  |"])
    expect(page.locator("h1")).to_contain_text("running")
    expect(lines.get_by_text("red", exact=True)).to_have_css("color", "rgb(255, 123, 123)")
    Path("more").touch()
    expect(lines).to_have_text(["red plain", "100%|###|", "outer 2", "in2 é"])
    expect(page.locator("#charts .card", has_text="GPU 0").locator("svg.plot")).to_have_count(2)
    Path("end").touch()
    expect(page.locator("h1")).to_contain_text("succeeded")
    expect(page.get_by_role("searchbox")).to_be_focused()
    expect(page.get_by_role("searchbox")).to_have_value("half typed")
    assert page.evaluate("window.isTheSamePage")
    assert download(page, "Download").startswith(b"\x1b[1;31mred\x1b[0m plain\n10%|#  |\r100%")

    before = page.url
    page.get_by_text("Rerun", exact=True).click()
    page.get_by_role("button", name="Submit").click()
    expect(page).not_to_have_url(before)
    section(page, "Runs")
    page.get_by_label("Search").fill("SEC")
    page.locator("select[name=status]").select_option("succeeded")
    page.get_by_role("button", name="Apply").click()
    expect(page).to_have_url("/runs?search=SEC&status=succeeded")
    expect(page.locator("tbody a")).to_have_text(["second", "second"])


def a_run_is_stopped_and_a_host_drained_by_keyboard_and_a_viewer_is_refused(stage):
    submit("long", "sleep 600", "--gpu", "1")
    page = stage.visitor()
    page.goto("/runs/main/long")
    page.get_by_label("paste a token").fill("wrong")
    page.keyboard.press("Enter")
    expect(page.get_by_role("alert")).to_contain_text("not valid")
    page.get_by_label("paste a token").fill(berth("user", "create", "vic", "--role", "manager"))
    page.keyboard.press("Enter")
    press(page, "Stop")
    # The form is sent as it was before the role changed.
    stale = page.locator("details.confirm form").evaluate("form => form.outerHTML")
    berth("project", "grant", "main", "vic", "viewer")
    expect(page.get_by_text("A viewer cannot stop")).to_be_visible()
    host = berth_json("fleet")[0]["name"]
    drain = f'<form method="post" action="/hosts/{host}"><button name="do" value="drain"></button></form>'
    for form, refusal in (stale, "vic is a viewer"), (drain, "only an admin"):
        page.evaluate("form => document.body.insertAdjacentHTML('beforeend', form)", form)
        page.locator("body > form button").first.click()
        expect(page.get_by_role("alert")).to_contain_text(refusal)
    stage.forgive("status of 403")
    assert (berth_json("get", "long")["status"], berth_json("fleet")[0]["status"]) == ("running", "ready")

    admin = stage.admin()
    admin.locator("a.tile", has_text="long").click()
    expect(admin.locator("h1")).to_contain_text("long")
    press(admin, "Stop")
    press(admin, "Stop it")
    expect(admin.locator("h1")).to_contain_text("stopped")
    press(admin, host)
    expect(admin.locator("#topology")).to_be_visible()
    press(admin, "Drain")
    press(admin, "Drain it")
    expect(admin.locator("h1")).to_contain_text("draining")
    assert berth_json("fleet")[0]["status"] == "draining"
    press(admin, "Resume")
    expect(admin.locator("h1")).to_contain_text("ready")
    expect(admin.locator("#events")).to_contain_text(re.compile("resumed.*admin.*drained"))

    section(admin, "Members")
    admin.get_by_label("User", exact=True).fill("vic")
    admin.get_by_role("button", name="Grant").click()
    expect(admin.locator("tr", has_text="vic")).to_contain_text("user")
    section(admin, "Tokens")
    admin.get_by_label("Name").fill("ci")
    admin.keyboard.press("Enter")
    berth("ps", BERTH_SERVER=stage.url, BERTH_TOKEN=admin.locator("#token").inner_text())
    berth("project", "revoke", "main", "vic")
    section(page, "Offers")
    expect(page.locator(".empty")).to_contain_text("berth project grant")
    section(page, "Runs")
    admin.goto("/tokens?user=vic")
    press(admin, "Revoke")
    press(admin, "Revoke it")
    expect(page.locator("h1")).to_have_text("Sign in to Berth")

    press(admin, "Theme: auto")
    press(admin, "Theme: light")
    admin.reload()
    expect(admin.locator("body")).to_have_css("background-color", "rgb(15, 18, 23)")
    cookies = admin.context.cookies()
    press(admin, "Sign out admin")
    expect(admin.locator("h1")).to_have_text("Sign in to Berth")
    admin.context.add_cookies(cookies)
    admin.goto("/runs")
    expect(admin.locator("h1")).to_have_text("Sign in to Berth")


# It tries each way to read or act as the viewer, and lists those that worked.
SERVICE_PAGE = """<body><iframe name="sink"></iframe><form method="post" action="/runs/main/victim/stop" target="sink"></form>
<script>
const tries = {
  cookie: () => document.cookie,
  key: () => localStorage.getItem("berth-key"),
  page: async () => (await fetch("/runs", {credentials: "include"})).text(),
  api: async () => (await fetch("/api/v1/server", {credentials: "include"})).text(),
  post: async () => void await fetch("/runs/main/victim/stop", {method: "POST", credentials: "include", mode: "no-cors"}),
  call: async () => void await fetch("/api/v1/projects/main/runs/victim/stop", {method: "POST", credentials: "include", mode: "no-cors"}),
  window: async () => { const other = open("/runs"); await new Promise(done => setTimeout(done, 1000)); return other.document.title; },
  form: () => new Promise(done => { document.querySelector("iframe").onload = () => done(); document.forms[0].submit(); }),
  worker: () => navigator.serviceWorker.register("index.html"),
};
(async () => {
  const worked = [];
  for (const [name, attempt] of Object.entries(tries)) try { if (await attempt()) worked.push(name); } catch {}
  document.title = `worked: [${worked}]`;
})();
</script>"""


def hostile_names_logs_and_services_do_nothing(stage):
    Path("hostile").write_text(f"{HOSTILE}\n\x1b]8;;javascript:alert(3)\x1b\\link\x1b]8;;\x1b\\\x1b]0;title\x07\x1b[38;2;1;2;3m\x1b[999999999C.\n")
    apply(name="logs", runtime="host", env={"A": HOSTILE}, commands=["cat hostile", f"exit 1 # {HOSTILE}"])
    berth("run", "-d", "-n", "message", "--", f"x;=cmd()\n@SUM(1) {HOSTILE}")
    berth("user", "create", "mallory", "--email", "<script>alert(4)</script>@x")
    page = stage.admin("logs")
    expect(page.locator(".terminal div div").first).to_have_text(HOSTILE)
    expect(page.locator(".terminal div div").nth(1)).to_have_text("link")
    expect(page.locator("#file")).to_contain_text("<script>alert(2)</script>")
    paths = ["/runs/main/logs", "/runs/main/logs/search?q=<script>", "/runs/main/message", "/", "/runs", "/events", "/members"]
    for path in [*paths, f"/runs?search={HOSTILE}&user={HOSTILE}", f"/sign-in?next={HOSTILE}", "/hosts/<img src=x onerror=alert(5)>"]:
        page.goto(path)
        if path in paths[:5] + paths[6:]:
            expect(page.locator("main")).to_contain_text("<script>alert(")
        assert page.locator("main img, main script, main a[href^=javascript]").count() == 0, path
    stage.forgive("status of 404")
    section(page, "Runs")
    exported = download(page, "Export CSV").decode()
    assert "x;'=cmd()" in exported
    for delimiter in ",;":
        rows = csv.reader(io.StringIO(exported), delimiter=delimiter)
        assert not any(cell.strip().startswith(tuple("=+-@")) for row in rows for cell in row)

    submit("victim", "sleep 600")
    Path("index.html").write_text(SERVICE_PAGE)
    Path("own.js").write_text("document.title = 'taken'")
    apply(type="service", name="site", runtime="host", port="auto", auth=False, commands=["exec python3 -m http.server -b 127.0.0.1 $BERTH_PORT"])
    berth("wait", "--ready", "site")
    section(page, "Services")
    with page.context.expect_page() as opened:
        page.get_by_role("link", name="/proxy/services/main/site/").click()
    expect(opened.value).to_have_title("worked: []")
    assert berth_json("get", "victim")["status"] == "running"

    # Were markup ever to get in, the policy would still not run a service's script.
    assert stage.errors == []
    script = "src => new Promise(done => document.body.append(Object.assign(document.createElement('script'), {src, onload: () => done('ran'), onerror: () => done('blocked')})))"
    assert page.evaluate(script, "/proxy/services/main/site/own.js") == "blocked"
    stage.forgive("Content Security Policy")


def a_long_log_opens_at_its_end_and_is_searched_and_outlives_a_restart(stage):
    submit("long", f"seq -f 'line %.0f of many' 300000; touch printed; {until_file('more')}; echo after; sleep 600")
    submit("waiter", until_file("printed"))
    berth("wait", "waiter")
    page = stage.admin("long")
    lines = page.locator(".terminal div div")
    expect(lines.last).to_have_text("line 300000 of many")
    expect(lines.last).to_be_in_viewport()
    assert lines.count() <= 10_000

    os.kill(berth_json("server", "status")["coordinator_pid"], signal.SIGKILL)
    Path("more").touch()
    expect(page.locator("#outage")).to_contain_text("does not answer")
    expect(page.locator("#outage")).to_be_visible()
    berth("ps")
    expect(lines.last).to_have_text("after")
    expect(lines.nth(-2)).to_have_text("line 300000 of many")
    expect(page.locator("#outage")).to_be_hidden()
    stage.forgive("net::ERR_")

    page.get_by_role("searchbox").fill("LINE 123456 ")
    page.keyboard.press("Enter")
    page.locator(".matches a").click()
    expect(lines.first).to_have_text("line 123456 of many")
    expect(page.get_by_role("link", name="Later")).to_be_attached()
    last = int(lines.last.inner_text().split()[1])
    page.get_by_role("link", name="Later").click()
    expect(lines.first).to_have_text(f"line {last + 1} of many")
    page.get_by_role("link", name="Earlier").click()
    expect(page).to_have_url(re.compile("guess"))
    expect(lines.first).to_have_text(re.compile(r"^line \d+ of many$"))
    expect(page.get_by_text(f"line {last + 1} of many")).to_be_attached()
    page.goto("/runs/main/long/search?q=many")
    page.get_by_role("link", name="Search on").click()
    expect(page.locator(".matches samp").first).to_have_text("line 201 of many")


def empty_pages(stage):
    page = stage.visitor()
    page.goto("/")
    look(page, "empty-sign-in")
    page = stage.admin()
    for name in SECTIONS:
        section(page, name)
        # The admin has a token, and has signed in.
        if name not in ("Events", "Tokens"):
            expect(page.locator(".empty code", has_text="berth ").first).to_be_visible()
        look(page, f"empty-{name}")


def busy_pages(stage):
    berth("user", "create", "ann", "--gpu-quota", "8")
    berth("project", "set", "main", "--gpu-quota", "64")
    berth("volume", "create", "datasets", "--host", berth_json("fleet")[0]["name"])
    submit("fine-tune", r"printf '\033[32mINFO\033[0m step %s\n' $(seq 40); sleep 600", "--gpu", "4")
    held = {"image": "none", "env": {"HOLD": "1"}, "fleets": ["rack"]}
    apply(name="a-name-as-long-as-a-name-can-be_0123456789012345678901234567890", resources={"gpu": 8}, **held)
    apply(name="sweep", array=30, resources={"gpu": 3}, **held)
    apply(name="waits", resources={"gpu": 8}, **held)
    urllib.request.urlopen(berth_json("get", "chat")["url"]).read()
    page = stage.admin("fine-tune")
    expect(page.locator("#charts .card")).to_have_count(5)
    look(page, "busy-run")
    shown = {
        "Overview": "Xid 79",
        "Runs": "0 of 30 done",
        "Fleets": "rack-2",
        "Services": "2 of 2",
        "Volumes": "datasets",
        "Usage": "24 of 64",
        "Events": "submitted",
        "Members": "ann",
        "Tokens": "this session",
        "/runs/main/sweep": "sweep[3]",
        "/runs/main/waits": "Why each host",
        "/runs/main/flaky": re.compile("Cause: exited.*Attempt 2.*boom.*retry.*exit 3", re.DOTALL),
        "/runs/main/chat": "chat[1]",
        f"/hosts/{berth_json('fleet')[0]['name']}": re.compile("Xid 79.*Topology"),
    }
    for place, text in shown.items():
        page.goto(place) if "/" in place else section(page, place)
        expect(page.locator("main")).to_contain_text(text)
        look(page, "busy-" + ("host" if "hosts" in place else place.split("/")[-1]))


def offers(stage):
    page = stage.admin()
    section(page, "Offers")
    look(page, "busy-Offers")
    everything = page.locator("tbody tr").count()
    page.get_by_label("GPU").fill("H100")
    page.keyboard.press("Enter")
    expect(page).to_have_url("/offers?gpu=H100")
    assert 0 < page.locator("tbody tr", has_text="H100").count() == page.locator("tbody tr").count() < everything


with stage() as own:
    globals()[sys.argv[1]](own)
