"""`blockmap train` on a sparse_embedding, which one Paddle process cannot run, against NumPy."""

import json
import subprocess

import numpy as np
import pytest
from jobs import assert_same_bits
from keyed_model import KEYS, KeyedTable, assert_same_model
from samples import programs, write_tensors

from blockmap import _native
from blockmap._command import executable

BATCH, STEPS = 12, 8
DICE = np.random.default_rng(1)
DATA = {"ids": DICE.choice(KEYS, (BATCH * STEPS, 1)), "y": DICE.random((BATCH * STEPS, 1), "f")}
DATA["ids"][:4, 0] = KEYS[:4]
DENSE = {"out_w": DICE.normal(0, 0.3, (16, 1)).astype("f"), "out_b": np.zeros(1, "f")}
SGD = {"optimizer": "sgd", "learning_rate": 0.5, "initializer": ["constant", 0.125]}


def read_tensors(path):
    return {k: v[2].view(v[0]).reshape(v[1]) for k, v in _native.map_tensors(path).items()}


def run(*words):
    done = subprocess.run(
        [executable(), *words], capture_output=True, text=True, timeout=60, check=False
    )
    assert done.returncode == 0, done.stderr


def train(folder, settings, *flags, pservers=3, trainers=2, init=None):
    folder.mkdir(exist_ok=True)
    (folder / "tables.json").write_text(json.dumps({"tables": {"table": settings}}))
    main, startup = programs("sparse_embedding_v2")
    words = ["train", main, f"--startup={startup}", f"--table-config={folder}/tables.json"]
    words += [f"--pservers={pservers}", f"--trainers={trainers}", f"--batch-size={BATCH}"]
    words += ["--data", write_tensors(folder / "data", DATA), f"--out={folder}/run"]
    run(*words, "--init", init or write_tensors(folder / "init", DENSE), *flags)
    return read_tensors(folder / "run/weights.safetensors")


def export(folder, *flags):
    run("export", folder / "run", "--out", folder / "export", *flags)
    return folder / "export"


def in_numpy(settings, epochs=1):
    table, weight, bias = KeyedTable(16, settings), DENSE["out_w"], DENSE["out_b"]
    batches = zip(DATA["ids"].reshape(STEPS, -1), DATA["y"].reshape(STEPS, -1, 1), strict=True)
    for keys, y in list(batches) * epochs:
        rows = table.look_up(keys)
        error = 2 * (rows @ weight + bias - y) / BATCH
        table.step(keys, error @ weight.T)
        weight, bias = weight - 0.1 * rows.T @ error, bias - 0.1 * error.sum()
    return {**table.tensors("table"), "out_w": weight, "out_b": bias}


@pytest.mark.parametrize(
    "changes",
    [
        {"bounds": [0.1, 0.14]},
        {"optimizer": "adagrad", "learning_rate": 0.05, "epsilon": 0.01, "admit_after": 2},
        {"optimizer": "rowwise_adagrad", "initial_accumulator": 0.01, "learning_rate": 0.1},
        {"optimizer": "adam", "learning_rate": 0.02, "beta1": 0.8, "epsilon": 1e-3},
        {"optimizer": "ftrl", "l1": 0.004, "l2": 0.1},
    ],
    ids=lambda changes: changes.get("optimizer", "sgd"),
)
def test_each_optimizer_follows_numpy(changes, tmp_path):
    weights = train(tmp_path, SGD | changes)
    assert_same_model(weights, in_numpy(SGD | changes), "table")
    exported = read_tensors(export(tmp_path))
    assert_same_bits({name: exported[name] for name in weights}, weights)


@pytest.mark.parametrize("optimizer", ["sgd", "rowwise_adagrad", "adam"])
def test_a_job_goes_on_from_an_export_on_other_pservers(optimizer, tmp_path):
    settings = SGD | {
        "optimizer": optimizer,
        "learning_rate": 0.02,
        "initializer": ["constant", 0.25],
    }
    train(tmp_path / "first", settings)
    init = export(tmp_path / "first", *([] if optimizer == "sgd" else ["--with-state"]))
    weights = train(tmp_path / "second", settings, pservers=2, init=init)
    assert_same_model(weights, in_numpy(settings, epochs=2), "table")


def test_evaluation_reads_first_values_and_makes_no_rows(tmp_path):
    held_out = {"ids": np.array([[77], [-78], [KEYS[2]]]), "y": np.ones((3, 1), "f")}
    weights = train(tmp_path, SGD, "--eval-data", write_tensors(tmp_path / "held_out", held_out))
    want = in_numpy(SGD)
    assert_same_model(weights, want, "table")
    assert_same_model(read_tensors(export(tmp_path)), want, "table")
    rows = np.vstack([np.full((2, 16), 0.125), want["table"][0]])
    events = map(json.loads, (tmp_path / "run/metrics/trainer_0.jsonl").read_text().splitlines())
    (loss,) = {event["eval_loss"] for event in events if event["event"] == "evaluation"}
    assert loss == pytest.approx(np.mean((rows @ want["out_w"] + want["out_b"] - 1) ** 2), 1e-4)


def test_one_async_trainer_follows_numpy_and_two_make_the_same_keys(tmp_path):
    settings = SGD | {"optimizer": "adam", "learning_rate": 0.02, "epsilon": 1e-3}
    want = in_numpy(settings)
    assert_same_model(train(tmp_path / "one", settings, "--mode=async", trainers=1), want, "table")
    weights = train(tmp_path / "two", settings, "--mode=async")
    assert sorted(weights["table@keys"].tolist()) == want["table@keys"].tolist()
    assert (weights["table"] != 0.125).any(axis=1).all()
