"""`raylift.run` and `raylift.runs`, with real Ray on this machine."""

import contextlib
import io
from pathlib import Path

import raylift

CLUSTER = {"cluster_name": "c", "provider": {"type": "localhost"}, "max_workers": 0}
Path("app").mkdir()
Path("app/job.sh").write_text("echo $WORD; echo $RAYLIFT_RUN_ID >id; exit 5")

with contextlib.redirect_stdout(io.StringIO()) as printed:
    try:
        raylift.run(
            CLUSTER,
            "bash job.sh",
            fallback={**CLUSTER, "cluster_name": "d"},
            working_dir="app",
            download="id",
            runtime_env={"env_vars": {"WORD": "grüße"}},
        )
    except raylift.JobError as error:
        run = error.run
assert "grüße" in printed.getvalue(), printed.getvalue()
assert (run.state, run.exit_code, run.job.status) == ("failed", 5, "FAILED"), run
assert Path("app/id").read_text().strip() == run.id

assert raylift.runs.list() == [run] and raylift.runs.wait(run.id, check=False) == run
assert [attempt.outcome for attempt in raylift.runs.status(run).attempts] == ["failed"]
assert raylift.runs.logs(run) == printed.getvalue()
assert raylift.runs.download(run, to="copy").copied == ["copy/id"]
assert raylift.runs.cancel(run).state == "failed"
raylift.runs.remove(run)
assert raylift.runs.list() == []
