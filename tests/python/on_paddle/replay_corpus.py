"""Usage: replay_corpus.py CORPUS RECORDED [CASE...]

Trains through DistributedExecutor the corpus's cases that have a reference, and those that
record_corpus.py has written. The exit status says whether all ended as they should.
"""

import json
import sys
import traceback
from pathlib import Path

import numpy as np
import paddle
from jobs import assert_close
from recording import batches_of, fed, part

import blockmap
from blockmap.paddle import DistributedExecutor

BATCH_SIZE = 24
LACKED_BY_PADDLE_3 = {"rnn_while": "lod_rank_table", "rnn_static": "recurrent"}


def train(folder):
    if (folder / "run.npz").exists():
        run = dict(np.load(folder / "run.npz"))
        loss, batches = str(run["loss_name"]), batches_of(run)
    else:
        run = dict(np.load(folder / "reference.npz"))
        loss, feed = json.loads((folder / "facts.json").read_text())["loss"], part(run, "feed/")
        starts = range(0, BATCH_SIZE * len(run["loss"]), BATCH_SIZE)
        batches = ({k: v[n : n + BATCH_SIZE] for k, v in feed.items()} for n in starts)
    scope = paddle.static.Scope()
    executor = DistributedExecutor(folder / "main.pb", folder / "startup.pb", scope=scope)
    executor.set_state_dict(part(run, "init/"))
    losses = np.ravel([executor.run(fed(paddle, batch), loss) for batch in batches])
    state, want = executor.state_dict(), part(run, "final/")
    executor.close()
    got = {name: state[name] for name in want}
    assert_close(got | {"loss": losses}, want | {"loss": run["loss"].astype(losses.dtype)})


def outcome(folder):
    lacked = None if paddle.__version__.startswith("2.") else LACKED_BY_PADDLE_3.get(folder.name)
    try:
        train(folder)
    except Exception as error:
        if lacked and isinstance(error, blockmap.BadInput) and lacked in str(error):
            return f"refused: {error}"
        traceback.print_exc()
        return "FAILED"
    return "passed"


def main():
    corpus, recorded, *chosen = sys.argv[1:]
    references = [*Path(recorded).glob("*/run.npz"), *Path(corpus).glob("*/reference.npz")]
    folders = {path.parent.name: path.parent for path in references}
    paddle.enable_static()
    blockmap.configure(pservers=3)
    outcomes = []
    for name in chosen or sorted(folders):
        outcomes.append(outcome(folders[name]))
        print(f"{name}: {outcomes[-1]}", flush=True)
    passed, failed = outcomes.count("passed"), outcomes.count("FAILED")
    print(f"Paddle {paddle.__version__}: {passed} passed, {failed} failed")
    return passed == 0 or failed > 0


if __name__ == "__main__":
    sys.exit(main())
