"""A job that goes on until its test is over. It has a hashed table."""

import contextlib
import json

import numpy as np
from samples import programs, write_tensors
from serving import running, wait_until

from blockmap._command import executable

KEYS = 40


@contextlib.contextmanager
def watched_job(folder, *flags):
    """Gives the run's folder."""
    settings = {"optimizer": "sgd", "learning_rate": 0.001, "max_memory": "1GiB"}
    (folder / "tables.json").write_text(json.dumps({"tables": {"table": settings}}))
    data = {"ids": np.arange(KEYS).reshape(-1, 1), "y": np.zeros((KEYS, 1), "f")}
    main, startup = programs("sparse_embedding_v2")
    words = ["train", main, f"--startup={startup}", f"--table-config={folder}/tables.json"]
    words += ["--pservers=2", "--trainers=2", "--batch-size=8", "--steps=100000000"]
    words += ["--data", write_tensors(folder / "data", data), f"--out={folder}/run", *flags]
    with running(executable(), *words, "--log-every=100000"):
        wait_until((folder / "run/block_map.json").exists)
        yield folder / "run"
