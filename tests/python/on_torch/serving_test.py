"""A model with no job reads an export, or read-only pservers, as its trainer read the job."""

import contextlib
import copy
import io
import multiprocessing
import pickle
import shutil
import subprocess
import threading
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import pytest
import torch
from samples import ROOT
from serving import export, serving, wait_until
from torch import nn, optim

import blockmap
from blockmap import BadInput
from blockmap._command import executable
from blockmap.torch import (
    DistributedOptimizer,
    Embedding,
    EmbeddingBag,
    EmbeddingBagCollection,
    connect,
    convert_embeddings,
    load_export,
    restore_embeddings,
)

IDS = torch.arange(60).reshape(20, 3)  # Steps bring those below 40.
STEPS = 6


class Clicks(nn.Module):
    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        own = {"optimizer": "adagrad", "learning_rate": 0.1}
        self.users = Embedding(None, 4, **own)
        self.tags = EmbeddingBag(None, 4, admit_after=2, evict_after=2, **own)
        self.items = Embedding(60, 4, padding_idx=1)
        self.head = nn.Sequential(nn.BatchNorm1d(12), nn.Linear(12, 1))

    def forward(self, ids):
        parts = self.users(-ids[:, 0]), self.tags(ids << 40), self.items(ids[:, 1])
        return self.head(torch.cat(parts, 1)).squeeze(1)

    def last_bias(self):
        return self.head[1].bias.item()


@torch.no_grad()
def scores_of(model):
    return model.eval()(IDS).tolist()


def train(folder, seed=0, **settings):
    """The scores after each step, which is saved in a folder of its own number."""
    blockmap.configure(checkpoints=folder / "own", pservers=2, **settings)
    model, scores = Clicks(seed), {}
    optimizer = DistributedOptimizer(optim.SGD(model.parameters(), 0.1), model)
    for step in range(1, STEPS + 1):
        optimizer.zero_grad()
        (model.train()(torch.randint(40, (8, 3))) - 1).square().mean().backward()
        optimizer.step()
        optimizer.save_checkpoint()
        shutil.copytree(folder / f"own/step-{step}", folder / f"step-{step}")
        scores[step] = scores_of(model)
    optimizer.close()
    blockmap.configure()
    return scores


class Run:
    def __init__(self, folder, **settings):
        self.folder, self.scores = folder, train(folder, **settings)

    def export(self, step, since=None, *flags):
        flags += ("--since", self.folder / f"step-{since}") if since else ()
        out = self.folder / f"{step}-{since}-{len(flags)}.safetensors"
        return export(self.folder / f"step-{step}", out, *flags)

    def publish(self, step, folder):
        folder.mkdir(exist_ok=True)
        shutil.copytree(self.folder / f"step-{step}", folder / "copy").rename(
            folder / f"step-{step}"
        )


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return Run(tmp_path_factory.mktemp("run"))


def loaded(path):
    model = Clicks(seed=9).eval()
    load_export(model, path)
    return model


@contextlib.contextmanager
def predicting(model, allowed):
    """Two threads call the model, and must always get the scores of one step."""
    stop, seen = threading.Event(), []

    def predict():
        while not stop.is_set():
            seen.append(allowed.index(scores_of(model)))

    with ThreadPoolExecutor() as pool:
        threads = [pool.submit(predict) for _ in range(2)]
        try:
            yield lambda index: wait_until(lambda: index in seen or any(t.done() for t in threads))
        finally:
            stop.set()
        for thread in threads:
            thread.result()


def test_deltas_apply_while_other_threads_predict(run):
    model = copy.deepcopy(loaded(run.export(1)))
    with predicting(model, list(run.scores.values())) as wait_for:
        for step in range(2, STEPS + 1):
            assert load_export(model, run.export(step, step - 1)) == step
            wait_for(step - 1)


def test_rows_are_rounded_as_they_were_on_their_way(tmp_path):
    run = Run(tmp_path, transit_dtype="bfloat16")
    assert scores_of(loaded(run.export(3))) == run.scores[3]


def test_what_is_refused_leaves_the_model_as_it_was(run, tmp_path):
    model, other = loaded(run.export(2)), Run(tmp_path / "other", seed=1)
    whole = run.export(3).read_bytes()
    (tmp_path / "flipped").write_bytes(whole[:-1] + bytes([whole[-1] ^ 1]))
    (tmp_path / "cut").write_bytes(whole[:-1])
    for path, cause in [
        (run.export(4, 3), "from step 3 to step 4, and step 2 is loaded"),
        (other.export(3, 2), "of another run"),
        (tmp_path / "flipped", "does not match its checksum"),
        (tmp_path / "cut", "cut"),
        (ROOT / "tests/fixtures/formats/export_v2.safetensors", "of another model"),
    ]:
        with pytest.raises(BadInput, match=cause):
            load_export(model, path)
        assert scores_of(model) == run.scores[2]


def test_a_forked_worker_and_a_copy_go_their_own_ways(run):
    model, delta = loaded(run.export(1)), run.export(2, 1)
    context, twin = multiprocessing.get_context("fork"), copy.deepcopy(model)
    results = context.SimpleQueue()

    def work():
        before = scores_of(model)
        load_export(model, delta)
        results.put([before, scores_of(model)])

    worker = context.Process(target=work)
    worker.start()
    worker.join()
    assert worker.exitcode == 0
    assert results.get() == [run.scores[1], run.scores[2]]
    load_export(twin, delta)
    assert (scores_of(model), scores_of(twin)) == (run.scores[1], run.scores[2])


@pytest.mark.parametrize(("rows", "error"), [("float16", 2e-3), ("bfloat16", 2e-2), ("int8", 2e-2)])
def test_rows_in_fewer_bits_predict_nearly_alike(run, rows, error):
    model = loaded(run.export(2, None, "--rows", rows))
    load_export(model, run.export(3, 2, "--rows", rows))
    assert scores_of(model) != run.scores[3]
    assert scores_of(model) == pytest.approx(run.scores[3], abs=error)


def run_program(folder, *exports):
    _models = [loaded(each) for each in exports]
    return torch.export.load(folder / "program.pt2").module()(IDS).tolist()


def test_a_saved_program_takes_any_batch_and_only_its_own_step(run, tmp_path):
    model, file = loaded(run.export(3)), io.BytesIO()
    shapes = [{0: torch.export.Dim("batch", min=2)}]
    torch.export.save(torch.export.export(model, (IDS[:4],), dynamic_shapes=shapes), file)
    file.seek(0)
    program, _other = torch.export.load(file).module(), loaded(run.export(3))
    assert program(IDS).tolist() == pytest.approx(run.scores[3], abs=1e-6)
    load_export(model, run.export(4, 3))
    with pytest.raises(BadInput, match="of the step that it was exported at"):
        program(IDS)
    (tmp_path / "program.pt2").write_bytes(file.getvalue())
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        got = pool.submit(run_program, tmp_path, run.export(2), run.export(3)).result()
    assert got == pytest.approx(run.scores[3], abs=1e-6)


def test_a_model_that_lacks_a_part_of_the_export_must_say_so(run):
    with torch.inference_mode():
        part = nn.Module()
        part.items = convert_embeddings(nn.Embedding(60, 4, sparse=True))
        with pytest.raises(BadInput, match="which the model lacks"):
            load_export(part, run.export(3))
        load_export(part, run.export(3), strict=False)
        assert torch.equal(part.items(IDS), loaded(run.export(3)).items(IDS))


def test_a_trace_that_would_keep_the_rows_is_refused(run):
    with pytest.raises(BadInput, match="restore_embeddings"):
        torch.jit.trace(loaded(run.export(3)), IDS, check_trace=False)


def test_a_pickled_model_has_its_rows_and_refuses_other_keys(run):
    model = loaded(run.export(3))
    twin, seen = pickle.loads(pickle.dumps(model)), model.users.state_dict()["weight@keys"]
    assert torch.equal(twin.users(seen), model.users(seen))
    model.users.add_rows(torch.tensor([5]), torch.ones(1, 4))
    for each in (twin, model):
        with pytest.raises(BadInput, match="key 99 has no row"):
            each.users(torch.tensor([99]))


def test_a_buffer_of_another_size_changes_nothing(run):
    model = Clicks(seed=9)
    model.head[0].running_mean = torch.zeros(5)
    before = model.head[1].weight.clone()
    with pytest.raises(BadInput, match="of another model"):
        load_export(model, run.export(3))
    assert torch.equal(model.head[1].weight, before)


def test_bounded_tables_become_plain_modules_again(run):
    model = restore_embeddings(loaded(run.export(3)))
    assert (type(model.items), type(model.users)) == (nn.Embedding, Embedding)
    assert scores_of(model) == run.scores[3]


def test_a_loaded_model_may_go_on_to_train(run):
    model = loaded(run.export(2))
    load_export(model, run.export(3, 2))
    blockmap.configure(checkpoints=False)
    DistributedOptimizer(optim.SGD(model.parameters(), 0.1), model)
    want = loaded(run.export(3)).state_dict()
    assert all(torch.equal(each, want[name]) for name, each in model.state_dict().items())


def test_a_collection_reads_as_its_tables_do(run):
    model = loaded(run.export(3))
    features, ids = {"one": "tags", "other": "tags"}, IDS << 40
    pooled = EmbeddingBagCollection({"tags": model.tags}, features)({"one": ids, "other": ids + 1})
    assert torch.equal(pooled, torch.cat([model.tags(ids), model.tags(ids + 1)], 1))
    assert pooled.any()


def test_the_sample_export_loads():
    model = nn.ModuleDict({"t": Embedding(None, 3, admit_after=2)})
    load_export(model, ROOT / "tests/fixtures/formats/export_v2.safetensors")
    state = model.state_dict()
    assert (state["t.weight@keys"].tolist(), state["t.weight"].tolist()) == ([7], [[0.75] * 3])


def test_a_reader_follows_the_steps_and_may_hold_one(run, tmp_path):
    folder, log, model = tmp_path / "saved", tmp_path / "log", Clicks(seed=9)
    with serving(folder, log) as addresses:
        run.publish(1, folder)
        reader = connect(model, addresses[0])
        with reader.hold() as step:
            run.publish(2, folder)
            wait_until(lambda: "serving step 2" in log.read_text())
            assert (step, scores_of(model)) == (1, run.scores[1])
        with predicting(model, list(run.scores.values())) as wait_for:
            for step in range(3, STEPS + 1):
                run.publish(step, folder)
                wait_for(step - 1)
        assert reader.step == STEPS
    assert log.read_text().count("block map: {") == 2


def test_holds_that_overlap_and_have_workers_go_on_to_the_next_step(run, tmp_path):
    folder, model, steps = tmp_path / "saved", Clicks(seed=9), set()
    run.publish(1, folder)

    def answer():
        deadline = time.monotonic() + 60
        while 2 not in steps and time.monotonic() < deadline:
            with reader.hold() as step:
                assert pool.submit(scores_of, model).result() == run.scores[step]
                steps.add(step)

    with serving(folder, tmp_path / "log") as addresses, ThreadPoolExecutor(8) as pool:
        reader = connect(model, addresses)
        threads = [pool.submit(answer) for _ in range(4)]
        wait_until(lambda: steps)
        run.publish(2, folder)
        for thread in threads:
            thread.result()
    assert steps == {1, 2}


def test_a_connected_model_is_read_only_until_its_reader_is_closed(run, tmp_path):
    folder, model, state = tmp_path / "saved", Clicks(seed=9), Clicks().state_dict()
    run.publish(1, folder)
    with serving(folder, tmp_path / "log") as addresses:
        reader = connect(model, addresses)
        assert not model.items.weight.detach().numpy().flags.writeable
        with pytest.raises((BadInput, RuntimeError), match="reads from pservers"):
            model.load_state_dict(state)
        with pytest.raises(BadInput, match="reads from pservers"):
            DistributedOptimizer(optim.SGD(model.parameters()), model)
        assert scores_of(model) == run.scores[1]
        run.publish(2, folder)
        want = loaded(run.export(2)).last_bias()
        wait_until(lambda: model.last_bias() == want)  # Any method follows the steps.
        assert scores_of(model) == run.scores[2]
        reader.close()
    load_export(model, run.export(3))
    assert scores_of(model) == run.scores[3]


def test_a_server_keeps_its_step_past_a_damaged_checkpoint(run, tmp_path):
    folder, log, model = tmp_path / "saved", tmp_path / "log", Clicks(seed=9)
    run.publish(1, folder)
    damaged = shutil.copytree(run.folder / "step-2", tmp_path / "step-2")
    (damaged / "pserver_1.safetensors").write_bytes(b"gone")
    with serving(folder, log) as addresses:
        connect(model, addresses)
        damaged.rename(folder / "step-2")
        wait_until(lambda: "step-2' is not served, and step 1 stays" in log.read_text())
        assert scores_of(model) == run.scores[1]
        with pytest.raises(BadInput, match="of another model"):
            connect(nn.ModuleDict({"users": Embedding(None, 5)}), addresses)
        with pytest.raises(BadInput, match="which the model lacks"):
            connect(nn.ModuleDict({"users": Embedding(None, 4)}), addresses)


def test_a_readers_credentials_only_read(run, tmp_path):
    job, own = tmp_path / "job.pem", tmp_path / "reader.pem"
    for words in ([job], [own, "--reader-of", job]):
        subprocess.run([executable(), "credentials", *words], check=True)
    model = Clicks(seed=9)
    with serving(run.folder / "step-3", tmp_path / "log", "--credentials", job) as addresses:
        connect(model, addresses, credentials=own)
        assert scores_of(model) == run.scores[3]
        with pytest.raises((BadInput, blockmap.JobFailed), match="credentials"):
            connect(Clicks(), addresses, timeout=1)
    words = [executable(), "serve", run.folder / "step-3", "--credentials", own]
    assert "a reader's" in subprocess.run(words, capture_output=True, text=True, check=False).stderr
