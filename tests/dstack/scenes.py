"""What a user of dstack's CLI and Python API does. tests/e2e/dstack.rs names a scene, and has set its coordinator up."""

import json
import os
import socket
import subprocess
import sys
import urllib.request
from contextlib import suppress
from pathlib import Path

from tools import (
    DSTACK,
    IMAGE,
    apply,
    berth,
    berth_json,
    dstack,
    has,
    refusal,
    row,
    run,
    sign_in,
    until,
    write,
)


def a_task_with_files_and_secrets_shows_in_both_clients():
    status = berth_json("server", "status")
    has(dstack("project", "add", "--name", "main", "--url", status["url"], "--token", "wrong", "-y", code=1), "denied")
    dstack("project", "add", "--name", "main", "--url", status["url"], "--token", status["token"], "-y")
    dstack("secret", "set", "KEY", "a-long-secret")
    has(dstack("secret", "list"), "KEY")
    assert "a-long-secret" not in dstack("secret", "get", "KEY")

    write("data/deep/a.txt", "from a folder\n")
    write("data/.dstackignore", "left\n")
    write("data/left", "")
    os.link("data/deep/a.txt", "data/link")
    os.chmod(write("tool.sh", "#!/bin/sh\necho from a file\n"), 0o755)
    commands = ["cat /data/link", "/bin/tool", "test ! -e /data/left", "echo ${#KEY} $GIVEN ${{ run.args }}", "exit 3"]
    keys = {"name": "job", "files": ["data:/data", "tool.sh:/bin/tool"], "env": ["KEY=${{ secrets.KEY }}", "GIVEN"], "commands": commands}
    has(apply("-d", "-e", "GIVEN=given", "--", "an arg", **keys), "idle", "submitted, detaching")
    berth("wait", "job", code=3)
    output = "from a folder\nfrom a file\n13 given an arg\n"
    assert (dstack("logs", "job"), berth("logs", "job")) == (output, output.strip())
    assert berth_json("get", "job")["jobs"][0]["attempts"][0]["allocation"]["cpu_millis"] == 1000
    has(row(dstack("ps"), "job"), "exited (3)", berth_json("fleet")[0]["name"])
    shown = json.loads(dstack("run", "get", "job", "--json"))
    assert (shown["status"], shown["latest_job_submission"]["exit_status"]) == ("failed", 3)
    assert shown["id"].replace("-", "") == berth_json("get", "job")["id"]
    assert [file["path"] for file in shown["run_spec"]["configuration"]["files"]] == ["/data", "/bin/tool"]

    has(dstack("event"), "[secret KEY]", "[run job] failed")
    assert "secret" not in dstack("event", "--within-run", "job")
    dstack("secret", "delete", "-y", "KEY")
    has(apply("-d", "-e", "GIVEN=", code=1, **keys), "needs the secret KEY")
    dstack("delete", "-y", "-f", "run.dstack.yml")
    assert berth_json("ps", "-a") == []


def applying_again_leaves_replaces_or_rolls_out():
    sign_in()
    task = {"name": "long", "commands": ["sleep 600"], "max_duration": "1h", "fleets": ["local"]}
    apply("-d", **task)
    first = berth_json("get", "long")["id"]
    has(apply("-d", **task), "Detected no changes")
    has(apply("-d", code=1, priority=5, **task), "cannot change `priority`")
    has(apply("-d", **task | {"env": ["A=1"]}), "cannot be updated in-place", "env")
    assert (berth_json("get", first)["status"], berth_json("get", "long")["spec"]["env"]) == ("stopped", {"A": "1"})
    dstack("stop", "-y", "long")
    berth("wait", "long", code=130)

    def service(page):
        write("www/index.html", page)
        commands = ["echo serving $(cat /www/index.html)", "httpd -f -p 8000 -h /www"]
        said = apply("-d", type="service", name="web", port=8000, auth=False, replicas=2, model="m", probes=[], files=["www:/www"], registry_auth={"username": "u", "password": "p"}, commands=commands, stop_duration="1s")
        until(lambda: (it := berth_json("get", "web")["service"])["rollout"] == "complete" and len(it["replicas"]) == it["ready"] == 2)
        assert urllib.request.urlopen(sign_in().runs.get("web").service_url).read().decode() == page
        return said

    service("one")
    has(service("two"), "can be updated in-place", "updated, detaching")
    has(dstack("apply", "-d", "-y", "-f", "run.dstack.yml"), "registry_auth", "updated, detaching")
    assert [it["number"] for it in berth_json("get", "web")["service"]["replicas"]] == [2, 3]
    has(dstack("ps", "-v"), "deployment=", "replica=0", "replica=1")
    assert dstack("logs", "web", "--replica", "1") == "serving two\n"
    assert sign_in().runs.get("web").service_model.url.endswith("/proxy/models/main/")
    dstack("stop", "-y", "-x", "web")
    until(lambda: berth_json("get", "web")["status"] == "stopped")
    assert b"".join(sign_in().runs.get("web").logs()) == b"serving two\n"


def berths_own_runs_fleets_and_volumes_show_in_dstack():
    client = sign_in()
    native = {
        "train": {"resources": {"gpu": "H100:2", "cpu": 0.5}, "commands": ["echo hello", "sleep 600"]},
        "waits": {"resources": {"gpu": 0.5}, "commands": ["true"]},
        "sweep": {"array": 3, "commands": ["echo item $BERTH_ARRAY_INDEX"]},
        "flaky": {"retry": {"max_attempts": 2}, "commands": ["echo try $BERTH_ATTEMPT", "exit 1"]},
        "again": {"retry": True, "commands": ["echo failing", "exit 1"]},
        "odd": {"entrypoint": "'[/no]such[b]program'"},
        "later": {"schedule": {"cron": "0 0 1 1 *"}, "commands": ["true"]},
        "never": {"after": "flaky", "commands": ["true"]},
        "desk": {"type": "dev-environment"},
        "idle": {"type": "service", "port": "auto", "commands": ["true"], "replicas": "0..2", "scaling": {"metric": "rps", "target": 1}},
    }
    for name, keys in native.items():
        berth("apply", "-y", "-d", "-f", write("own.yml", {"name": name, "runtime": "host"} | keys))
    until(lambda: [berth_json("get", name)["status"] for name in ("sweep", "never", "odd")] == ["succeeded", "failed", "failed"])
    until(lambda: (it := berth_json("get", "again"))["status"] == "queued" and it["attempts"] > 2)
    berth("stop", "-y", "again")
    assert b"".join(client.runs.get("again").logs()) == b"failing\n"
    table = dstack("ps", "-a", "-v")
    has(row(table, "again"), "stopped")
    has(row(table, "train"), "H100", ":2", "running")
    has(row(table, "waits"), "queued: waiting for")
    has(row(table, "sweep"), "done: ")
    has(row(table, "flaky"), "exited (1)")
    has(row(table, "odd"), "start failed")
    has(row(table, "never"), "dependency failed")
    logs = {name: b"".join(client.runs.get(name).logs()) for name in ("train", "waits", "sweep", "flaky", "later", "idle")}
    assert logs == {"train": b"hello\n", "waits": b"", "sweep": b"item 0\n", "flaky": b"try 2\n", "later": b"", "idle": b""}, logs
    has(b"".join(client.runs.get("flaky").logs(diagnose=True)).decode(), "gave up after 2 attempts")
    until(lambda: json.loads(berth("metrics", "train", "--json"))[0]["samples"])
    has(dstack("metrics", "train"), "97%")

    first = client.client.runs.list("main", None, limit=4)
    rest = client.client.runs.list("main", None, prev_submitted_at=first[-1].submitted_at, prev_run_id=first[-1].id)
    assert [it.run_spec.run_name for it in first + rest] == list(reversed(native))
    assert client.client.runs.get("main", run_id=rest[0].id).id == rest[0].id

    host = berth_json("fleet")[0]["name"]
    berth("fleet", "token", "empty")
    berth("volume", "create", "data")
    has(dstack("fleet", "-v"), "empty", "local", "H100", "busy")
    assert json.loads(dstack("fleet", "get", "local", "--json"))["instances"][0]["name"] == host
    has(row(dstack("volume", "-v"), "data"), f"folder on {host}", "active")
    volume = json.loads(dstack("volume", "get", "data", "--json"))
    assert [it.targets[0].name for it in client.client.events.list(target_volumes=[volume["id"]])] == ["data"]
    has(dstack("offer", "--gpu", "H100:2"), host, "busy")
    has(dstack("offer", "--gpu", "A100"), "No matching instance offers")


def what_berth_will_not_do_is_refused_with_its_own_command():
    client = sign_in()
    has(apply(name="attached", commands=["sleep 600"], code=1), "berth logs -f RUN", "berth apply -f FILE")
    has(dstack("attach", "attached", code=1), "berth attach RUN")
    run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", "key")
    fleet = {"type": "fleet", "name": "f", "ssh_config": {"user": "u", "identity_file": "key", "hosts": ["127.0.0.1"]}}
    gateway = {"type": "gateway", "name": "g", "backend": "aws", "region": "r", "domain": "g.test"}
    for keys in fleet, gateway:
        has(dstack("apply", "-y", "-f", write("other.dstack.yml", keys), code=1), "`berth apply -f FILE`")
    has(refusal(client.client.fleets.delete, "main", ["local"]), "berth fleet delete")
    has(apply("-d", dstack=True, code=1), "cannot carry out `dstack`")
    has(apply("-d", "--gpu", "64", code=1), "GPU")
    secret = Path("key").read_text().splitlines()[1].encode()
    assert not any(secret in path.read_bytes() for path in Path(os.environ["BERTH_HOME"]).rglob("*") if path.is_file())

    from dstack.api import Task

    berth("project", "create", "other")
    viewer, user = (sign_in(berth("user", "create", name, "--role", role)) for name, role in (("vic", "viewer"), ("ann", "user")))
    assert [it.name for it in viewer.runs.list()] == ["attached"]
    has(refusal(viewer.runs.apply_configuration, Task(image=IMAGE)), "vic is a viewer")
    has(refusal(user.runs.get("attached").stop), "is admin's")
    has(refusal(user.client.secrets.create_or_update, "main", "A", "b"), "takes a manager")
    has(refusal(user.client.runs.list, "other", None), "denied")
    has(refusal(user.client.fleets.list, "other"), "denied")
    has(refusal(user.runs.apply_configuration, Task(image=IMAGE, privileged=True)), "`privileged`")
    # One user's upload is nobody else's.
    plan = client.runs.get_run_plan(Task(image=IMAGE, files=[os.path.abspath("key") + ":/key"]))
    has(refusal(user.runs.apply_plan, plan, reserve_ports=False), "no longer has the uploaded files")


def the_python_api_submits_follows_and_stops():
    from dstack.api import GPU, Resources, Task, VirtualRepo

    client, repo = sign_in(), VirtualRepo()
    repo.add_file("src/count", b"seq 900000")
    client.repos.init(repo)
    made = client.runs.apply_configuration(Task(image=IMAGE, commands=["sh /workflow/src/count"], resources=Resources(memory="64MB")), repo=repo)
    until(lambda: made.refresh() or made.status.is_finished())
    assert made.status == "done" and b"".join(made.logs()).split() == [b"%d" % number for number in range(1, 900_001)]
    assert berth_json("get", made.name)["resources"]["memory"] == {"min": 0.0625, "max": 0.0625}
    has(refusal(client.runs.get_run_plan, Task(image=IMAGE, resources=Resources(gpu=GPU(name="H100", compute_capability="9.0")))), "H100")

    waits = client.runs.apply_configuration(Task(name="waits", image=IMAGE, commands=["sleep 600"]))
    until(lambda: waits.refresh() or waits.status == "running")
    assert [it.name for it in client.runs.list()] == ["waits"] and client.runs.get("nothing") is None
    has(refusal(waits.attach), "berth attach RUN")
    waits.stop(abort=True)
    until(lambda: waits.refresh() or waits.status == "terminated")

    from dstack._internal.cli.services.events import EventListFilters, EventPaginator

    for number in range(120):
        client.client.secrets.create_or_update("main", f"S{number}", "value")
    secrets = EventListFilters(include_target_types=["secret"])
    for ascending in True, False:
        names = [it.targets[0].name for it in EventPaginator(client.client.events).list(secrets, None, ascending)]
        assert names == [f"S{number}" for number in range(120)][:: 1 if ascending else -1]


def contents(home):
    """Of each file in a home whose daemons may still be cleaning up."""
    for folder, _, names in os.walk(home):
        for path in (Path(folder, name) for name in names):
            with suppress(FileNotFoundError):
                if path.is_file():
                    yield path.read_bytes()


def repos_arrive_with_their_changes():
    import forge

    def git(folder, *arguments):
        # Maintenance goes on in the background after a commit, and its lock file vanishes under a local clone.
        settings = "user.name=t", "user.email=t@t.test", "protocol.file.allow=always", "maintenance.auto=false"
        run("git", "-C", folder, *(word for it in settings for word in ("-c", it)), *arguments)

    https, ssh = forge.serve_https(), forge.serve_ssh("key")
    for name in "lib", "app":
        write(f"forge/{name}/{name}.txt", f"{name} as committed\n")
        git(f"forge/{name}", "init", "-b", "main")
        name == "app" and git("forge/app", "submodule", "add", "../lib")
        git(f"forge/{name}", "add", ".")
        git(f"forge/{name}", "commit", "-m", "one")
    git(".", "clone", "forge/app", "copy")
    git("copy", "remote", "set-url", "origin", f"{https}/app")
    write("copy/app.txt", "app as changed\n")
    Path("copy/new.bin").write_bytes(b"\0new\n")

    sign_in()
    apply("-d", "-t", forge.TOKEN, name="changed", repos=["copy:/app"], commands=["cd $DSTACK_REPO_DIR", "test $PWD = /app", "cat app.txt new.bin lib/lib.txt", "test ! -e .git"])
    apply("-d", "--git-identity", "key", name="by-key", repos=[{"url": f"{ssh}/app", "branch": "main"}], working_dir="/w", commands=["cat app.txt"])
    berth("wait", "changed", "by-key")
    assert (berth("logs", "changed"), berth("logs", "by-key")) == ("app as changed\n\0new\nlib as committed", "app as committed")
    logins = forge.TOKEN.encode(), Path("key").read_bytes().splitlines()[1]
    assert not any(login in content for content in contents(os.environ["BERTH_HOME"]) for login in logins)

    from dstack.api import RemoteRepo, Task

    def submit(client, **revision):
        repo = RemoteRepo.from_url(f"{https}/app", **revision)
        client.repos.init(repo, oauth_token=forge.TOKEN)
        client.runs.apply_configuration(Task(image=IMAGE), repo=repo)

    has(refusal(submit, sign_in(), repo_branch="gone"), "cannot fetch gone", "no such branch")
    has(refusal(submit, sign_in(berth("user", "create", "ann", "--role", "user"))), "git_hosts")
    git("forge/app", "config", "-f", ".gitmodules", "submodule.lib.url", https.replace("127.0.0.1", "localhost") + "/lib")
    git("forge/app", "commit", "-am", "elsewhere")
    has(refusal(submit, sign_in()), "not-in-git-hosts")


def offers_are_listed_and_grouped():
    sign_in()
    offers = json.loads(dstack("offer", "--gpu", "H100", "--json"))["offers"]
    assert [it["price"] for it in offers] == [it["price"] for it in berth_json("offer", "--gpu", "H100")] != []
    assert {it["backend"] for it in offers} == {"lambda"}
    has(row(dstack("offer", "--group-by", "gpu,backend"), "1"), "A10", "lambda")
    berth("apply", "-y", "-f", write("fleet.yml", {"type": "fleet", "name": "cloud", "nodes": "0..2", "backends": ["lambda"]}))
    has(row(dstack("fleet"), "cloud"), "0..2", "lambda")
    has(apply("-d", "--gpu", "A10", name="rented", commands=["true"]), "gpu_1x_a10", "$1.29")


def projects_and_fleets_are_imported_from_a_dstack_server():
    from dstack._internal.core.models.fleets import (
        ApplyFleetPlanInput,
        FleetConfiguration,
        FleetSpec,
    )
    from dstack._internal.core.models.profiles import Profile
    from dstack.api.server import APIClient

    has(run("berth", "import", "dstack", code=2).stderr.decode(), "--server-config")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    url, quiet = f"http://127.0.0.1:{port}", {"DSTACK_SERVER_CONFIG_DISABLED": "1", "DSTACK_SERVER_BACKGROUND_PROCESSING_DISABLED": "1"}
    server = subprocess.Popen([DSTACK, "server", "--host", "127.0.0.1", "--port", str(port), "--token", "old", "--no"], env=os.environ | quiet)
    try:
        until(lambda: socket.socket().connect_ex(("127.0.0.1", port)) == 0)
        old = APIClient(url, "old")
        old.projects.create("vision")
        old.secrets.create_or_update("vision", "HF_TOKEN", "value")
        run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", "key")
        key = {"public": Path("key.pub").read_text(), "private": Path("key").read_text()}
        rack = {"name": "rack", "placement": "cluster", "ssh_config": {"user": "u", "port": 1, "identity_file": "key", "ssh_key": key, "hosts": ["127.0.0.1"]}}
        cloud = {"name": "cloud", "nodes": "1..4", "resources": {"gpu": {"name": "H100", "compute_capability": "8.0"}}, "idle_duration": "1h"}
        for project, keys in ("main", rack), ("main", cloud), ("vision", cloud | {"backends": ["gcp"]}):
            old.fleets.apply_plan(project, ApplyFleetPlanInput(spec=FleetSpec(configuration=FleetConfiguration(**keys), profile=Profile(name="default"))))
        logins = [{"name": name, "url": url, "token": token} for name, token in (("main", "old"), ("vision", "old"), ("_odd", "old"), ("locked", "wrong"))]
        write(Path.home() / ".dstack/config.yml", {"projects": logins})
        backends = [{"type": "lambda", "creds": {"type": "api_key", "api_key": "k"}}, {"type": "gcp"}]
        write(Path.home() / ".dstack/server/config.yml", {"projects": [{"name": "speech", "backends": backends}], "plugins": ["p"]})
        said = run("berth", "import", "dstack").stderr.decode()
        again = run("berth", "import", "dstack").stderr.decode()
    finally:
        server.kill()
    print(said)
    has(said, "the hosts of the fleet rack", "the standing machines of the fleet cloud", "the fleet vision-cloud, since", "HF_TOKEN")
    has(said, "the project _odd", "the backend gcp", "the backends lambda", "the fleets of locked", "the fleets of speech", "`plugins`")
    has(again, "fleet rack is there already")
    assert [it["name"] for it in berth_json("project")] == ["locked", "main", "speech", "vision"]
    assert [(it.name, it.spec.configuration.nodes and it.spec.configuration.nodes.max) for it in sign_in().client.fleets.list("main")][1:] == [("cloud", 4), ("rack", None)]
    assert [it.name for it in sign_in().client.fleets.list("vision")] == ["local"]
    out = Path(os.environ["BERTH_HOME"]) / "imported"
    assert berth_json("check", "-f", str(out / "main.cloud.berth.yml"))["nodes"]["min"] == 1
    assert "PRIVATE" not in (out / "main.rack.berth.yml").read_text()
    has(berth("check", "-f", str(out / "main.rack.berth.yml")), "127.0.0.1")


globals()[sys.argv[1]]()
