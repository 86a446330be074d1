"""Submits a run and follows it, with a client that was generated from Berth's OpenAPI document. docs/api.md has the steps."""

import os
import sys
import uuid

from berth_client import AuthenticatedClient
from berth_client.api.runs import await_run, submit_run
from berth_client.models import Problem, RunSpec, Runtime, RunView, Submission


def checked(answer: RunView | Problem | None) -> RunView:
    if not isinstance(answer, RunView):
        sys.exit(f"error: {answer.message}" if answer else "error: the coordinator gave no answer")
    return answer


def main(command: list[str]) -> int:
    project = os.environ.get("BERTH_PROJECT", "main")
    client = AuthenticatedClient(base_url=os.environ["BERTH_SERVER"], token=os.environ["BERTH_TOKEN"])
    # With a key, a request that is repeated makes no second run.
    submission = Submission(key=str(uuid.uuid4()), spec=RunSpec(runtime=Runtime.HOST, exec_=command))
    run = checked(submit_run.sync(project, client=client, body=submission))
    print(f"submitted {run.name}", file=sys.stderr)

    # The generated `get_logs` returns once the whole log is there, so its client streams it here.
    path = f"/api/v1/projects/{project}/runs/{run.id}/logs"
    with client.get_httpx_client().stream("GET", path, params={"follow": True}) as log:
        for piece in log.raise_for_status().iter_bytes():
            sys.stdout.buffer.write(piece)
            sys.stdout.buffer.flush()

    while not run.finished_at:
        run = checked(await_run.sync(project, run.id, client=client))
    print(f"{run.name} {run.status}: {run.message}", file=sys.stderr)
    return run.exit_code if isinstance(run.exit_code, int) else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
