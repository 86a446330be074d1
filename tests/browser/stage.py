"""A browser that reaches nothing but loopback, and the `berth` command beside it."""

import json
import os
import shutil
import subprocess
from contextlib import contextmanager
from pathlib import Path

from playwright.sync_api import expect, sync_playwright

PATIENCE_MILLIS = 60_000
DESK = {"width": 1440, "height": 900}
PHONE = {"width": 375, "height": 740}
ONLY_LOOPBACK = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1, EXCLUDE localhost"


def berth(*arguments, **variables):
    done = subprocess.run(["berth", *arguments], env=os.environ | variables, stdout=subprocess.PIPE, text=True, check=True)
    return done.stdout.strip()


def berth_json(*arguments):
    return json.loads(berth(*arguments, "--json"))


def submit(name, script, *flags):
    berth("run", "-d", "-n", name, *flags, "--", "bash", "-c", script)


def apply(**keys):
    Path("file.yml").write_text(json.dumps(keys))
    berth("apply", "-y", "-d", "-f", "file.yml")


def until_file(name):
    return f"until [ -e {name} ]; do sleep 0.05; done"


class Stage:
    def __init__(self, browser):
        self.browser = browser
        self.url = berth_json("server", "status")["url"]
        self.errors = []

    def visitor(self, **options):
        """A page in a browser profile of its own. What the console complains of fails the scene."""
        context = self.browser.new_context(base_url=self.url, viewport=DESK, **options)
        context.set_default_timeout(PATIENCE_MILLIS)
        page = context.new_page()
        page.on("console", lambda message: message.type in ("error", "warning") and self.errors.append(message.text))
        page.on("pageerror", lambda error: self.errors.append(str(error)))
        page.on("dialog", lambda dialog: self.errors.append(f"a dialog: {dialog.message}"))
        page.on("request", lambda request: request.url.startswith(self.url) or self.errors.append(request.url))
        return page

    def admin(self, *run):
        page = self.visitor()
        page.goto(berth("dashboard", "--no-browser", *run))
        expect(page.get_by_role("button", name="Sign out admin")).to_be_visible()
        return page

    def forgive(self, text):
        """The browser logs a refusal, or a coordinator that is down, as an error."""
        self.errors[:] = [error for error in self.errors if text not in error]


def look(page, name):
    """At a desk and on a phone, nothing sticks out. With BERTH_SCREENSHOTS, that folder gets pictures."""
    for size, scheme, suffix in (PHONE, "light", "phone"), (DESK, "dark", "dark"), (DESK, "light", "desk"):
        page.set_viewport_size(size)
        page.emulate_media(color_scheme=scheme)
        if folder := os.environ.get("BERTH_SCREENSHOTS"):
            page.screenshot(path=f"{folder}/{name}-{suffix}.png", full_page=True, caret="initial")
        width = page.evaluate("document.documentElement.scrollWidth")
        assert width <= size["width"], f"{name} is {width} wide"


@contextmanager
def stage():
    expect.set_options(timeout=PATIENCE_MILLIS)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=[ONLY_LOOPBACK])
        own = Stage(browser)
        yield own
        assert own.errors == [], own.errors
