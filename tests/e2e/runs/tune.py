"""Counts to nine with Ray Tune. After steps 3 and 6 it waits for the test to take a machine."""

import os
import sys
import tempfile
import time
from pathlib import Path

from ray import tune


def count(config):
    starts = []
    if checkpoint := tune.get_checkpoint():
        with checkpoint.as_directory() as directory:
            *starts, step = map(int, Path(directory, "state").read_text().split())
    else:
        step = 0
    starts.append(step)
    while step < 9:
        step += 1
        with tempfile.TemporaryDirectory() as directory:
            Path(directory, "state").write_text(" ".join(map(str, [*starts, step])))
            checkpoint = tune.Checkpoint.from_directory(directory)
            tune.report({"step": step, "starts": str(starts)}, checkpoint=checkpoint)
        if step in (3, 6):
            # Tune's own state reaches the bucket meanwhile.
            time.sleep(8)
            print(f"waiting after step {step}", flush=True)
            time.sleep(3600)


root = os.environ["RAYLIFT_CHECKPOINT_DIR"]
trainable = tune.with_resources(count, {"trial": 1})
if tune.Tuner.can_restore(f"{root}/count"):
    tuner = tune.Tuner.restore(f"{root}/count", trainable, resume_errored=True)
else:
    sync = tune.SyncConfig(sync_period=1)
    config = tune.RunConfig(name="count", storage_path=root, sync_config=sync, verbose=0)
    tuner = tune.Tuner(trainable, run_config=config)
[result] = tuner.fit()
if result.error:
    sys.exit(1)
Path("result").write_text(f"{result.metrics['step']} from {result.metrics['starts']}")
