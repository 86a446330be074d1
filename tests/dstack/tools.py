"""dstack's own command and `berth` side by side, in a scratch HOME."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

from dstack._internal.core.errors import DstackError
from dstack.api import Client

IMAGE = os.environ["TEST_IMAGE"]
LAST_UPDATE_CHECK = Path.home() / ".cache/.dstack/cli/last_check"
DSTACK = str(Path(sys.executable).with_name("dstack"))


def run(*command, code=0, **variables):
    LAST_UPDATE_CHECK.parent.mkdir(parents=True, exist_ok=True)
    LAST_UPDATE_CHECK.touch()
    done = subprocess.run(command, check=False, env=os.environ | {"COLUMNS": "400"} | variables, capture_output=True, stdin=subprocess.DEVNULL)
    said = (done.stdout + done.stderr).decode(errors="replace")
    assert done.returncode == code and "Traceback" not in said, f"{command} gave {done.returncode}:\n{said}"
    return done


def dstack(*arguments, **options):
    return run(DSTACK, *arguments, **options).stdout.decode()


def berth(*arguments, **options):
    return run("berth", *arguments, **options).stdout.decode().strip()


def berth_json(*arguments):
    return json.loads(berth(*arguments, "--json"))


def has(text, *parts):
    for part in parts:
        assert part in text, f"{part!r} is not in:\n{text}"


def row(table, name):
    return next(" ".join(line.split()) for line in table.splitlines() if line.split()[:1] == [name])


def write(path, content):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(content if isinstance(content, str) else json.dumps(content))
    return path


def apply(*flags, code=0, **keys):
    return dstack("apply", "-y", "-f", write("run.dstack.yml", {"type": "task", "image": IMAGE} | keys), *flags, code=code)


def until(holds):
    deadline = time.monotonic() + 120
    while not holds():
        assert time.monotonic() < deadline, "it did not happen"
        time.sleep(0.1)


def refusal(call, *arguments, **options):
    try:
        call(*arguments, **options)
    except DstackError as error:
        return str(error)
    raise AssertionError(f"{call} was not refused")


def sign_in(token=None):
    """By dstack's variables. Gives the Python API."""
    status = berth_json("server", "status")
    os.environ.update(DSTACK_SERVER_URL=status["url"], DSTACK_TOKEN=token or status["token"], DSTACK_PROJECT="main")
    return Client.from_config(project_name="main", server_url=status["url"], user_token=token or status["token"])
