"""TorchRec's collections after convert_embeddings, against TorchRec's own in one process."""

import copy
import pickle

import pytest
import torch
import torchrec
from jobs import Launcher
from torch import nn
from torch.distributed.optim import _apply_optimizer_in_backward
from torchrec.distributed.train_pipeline import TrainPipelineSparseDist
from torchrec.inference.modules import quantize_embeddings
from torchrec.modules.embedding_configs import PoolingType
from torchrec.optim import CombinedOptimizer, KeyedOptimizerWrapper, WarmupOptimizer
from torchrec.optim.optimizers import in_backward_optimizer_filter

import blockmap
from blockmap._job.session import Session
from blockmap.torch import DistributedOptimizer, convert_embeddings

KEYS, BATCH, STEPS = ["user", "item", "history"], 6, 5


def bags(**options):
    configs = [
        torchrec.EmbeddingBagConfig(20, 8, "users", feature_names=["user", "item"]),
        torchrec.EmbeddingBagConfig(20, 4, "goods", feature_names=["item", "history"]),
    ]
    if not options.get("is_weighted"):
        configs[1].pooling = PoolingType.MEAN
    return torchrec.EmbeddingBagCollection(configs, **options)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.bags, self.weighed = bags(), bags(is_weighted=True)
        sequences = [torchrec.EmbeddingConfig(20, 3, "steps", feature_names=["history", "user"])]
        self.sequences = torchrec.EmbeddingCollection(sequences, need_indices=True)
        self.head = nn.Linear(24, 1)

    def forward(self, features):
        pooled, history = self.bags(features), self.sequences(features)["history"]
        joined = self.head(pooled.values() * self.weighed(features).values())
        steps = history.to_padded_dense(3).tanh().sum((1, 2))
        return (joined[:, 0] + steps + pooled["item@goods"].sum(1) - 1).square().mean()


def features_of(seed):
    generator = torch.Generator().manual_seed(seed)
    lengths = torch.randint(4, (len(KEYS) * BATCH,), generator=generator)
    values = torch.randint(20, (int(lengths.sum()),), generator=generator)
    weights = torch.rand(len(values), generator=generator)
    return torchrec.KeyedJaggedTensor(KEYS, values, weights, lengths)


def train_in_job():
    model = convert_embeddings(Model())
    optimizer = DistributedOptimizer(torch.optim.Adagrad(model.parameters(), 0.1), model)
    assert sum(each.pull_rows for each in optimizer.plan.block_map.variables.values()) == 5
    batches = [features_of(2 * step + blockmap.rank()) for step in range(STEPS)]
    for features in blockmap.torch.prefetch(batches):
        before = Session.current.client.traffic()[1]
        optimizer.zero_grad()
        model(features).backward()
        last_received = Session.current.client.traffic()[1] - before
        optimizer.step()
    return {name: value.clone() for name, value in model.state_dict().items()}, last_received


def test_two_trainers_equal_torchrec_in_one_process(tmp_path):
    model = Model()
    optimizer = torch.optim.Adagrad(model.parameters(), 0.1)
    for step in range(STEPS):
        optimizer.zero_grad()
        (sum(model(features_of(2 * step + rank)) for rank in range(2)) / 2).backward()
        optimizer.step()
    for state, last_received in Launcher(tmp_path).results(train_in_job, pservers=2):
        torch.testing.assert_close(state, dict(model.state_dict()))
        assert last_received < 200  # No rows, since they were prefetched.


@pytest.fixture
def wrap():
    jobs = []

    def wrapped(model):
        others = nn.Linear(1, 1)
        holder = nn.ModuleList([model, others])
        jobs.append(DistributedOptimizer(torch.optim.SGD(others.parameters(), 0.1), holder))
        return jobs[-1]

    yield wrapped
    for job in jobs:
        job.close()


def test_outputs_are_torchrecs_before_and_in_the_job_and_of_copies(wrap):
    plain, ours, features = Model(), convert_embeddings(Model()), features_of(0)
    unpickled = pickle.loads(pickle.dumps(ours))
    torch.testing.assert_close(unpickled(features), plain(features))
    wrap(ours)
    for model in (ours, copy.deepcopy(ours)):
        assert isinstance(model.bags, torchrec.EmbeddingBagCollection)
        got, expected = model.bags(features), plain.bags(features)
        assert (got.keys(), got.length_per_key()) == (expected.keys(), expected.length_per_key())
        torch.testing.assert_close(got.values(), expected.values())
        for name, expected in plain.sequences(features).items():
            got = model.sequences(features)[name]
            for part in ("values", "lengths", "weights"):
                torch.testing.assert_close(getattr(got, part)(), getattr(expected, part)())


def test_bags_that_samples_share_are_handed_out_by_their_inverse_indices(wrap):
    plain = bags()
    ours = convert_embeddings(copy.deepcopy(plain))
    wrap(ours)
    features = torchrec.KeyedJaggedTensor(
        KEYS,
        torch.tensor([1, 2, 3, 4, 5, 6, 7]),
        lengths=torch.tensor([2, 1, 1, 0, 1, 2]),
        stride_per_key_per_rank=[[1], [3], [2]],
        inverse_indices=(KEYS, torch.tensor([[0, 0, 0], [2, 1, 0], [1, 0, 1]])),
    )
    torch.testing.assert_close(ours(features).values(), plain(features).values())


def test_tables_on_the_meta_device_start_as_their_configuration_says(wrap):
    ours = convert_embeddings(bags(device=torch.device("meta")))
    wrap(ours)
    rows = ours.state_dict()["embedding_bags.users.weight"]
    assert 0.9 * 20**-0.5 < rows.abs().max() <= 20**-0.5
    assert ours(features_of(0)).values().device == ours.device


def test_a_hook_on_a_table_still_acts(wrap):
    plain = bags()
    plain.embedding_bags["users"].register_forward_hook(lambda _, __, pooled: pooled * 3)
    ours = convert_embeddings(copy.deepcopy(plain))
    wrap(ours)
    torch.testing.assert_close(ours(features_of(0)).values(), plain(features_of(0)).values())


@pytest.mark.parametrize("library", [torch.optim, torchrec.optim.optimizers])
@pytest.mark.parametrize(("kind", "options"), [("SGD", {}), ("Adagrad", {"eps": 1e-3})])
def test_an_optimizer_in_the_backward_pass_becomes_the_tables_own(wrap, library, kind, options):
    plain = bags()
    ours = copy.deepcopy(plain)
    for each, source in ((plain, torch.optim), (ours, library)):
        _apply_optimizer_in_backward(
            getattr(source, kind), each.parameters(), {"lr": 0.2, **options}
        )
    optimizer = wrap(convert_embeddings(ours))
    for step in range(3):
        for each in (plain, ours):
            each(features_of(step)).values().cos().sum().backward()
        optimizer.step()
    torch.testing.assert_close(dict(ours.state_dict()), dict(plain.state_dict()))


def test_one_that_pservers_lack_is_refused():
    tables = bags()
    _apply_optimizer_in_backward(torch.optim.SGD, tables.parameters(), {"lr": 1, "momentum": 0.9})
    with pytest.raises(blockmap.BadInput, match="cannot run the SGD with momentum"):
        convert_embeddings(tables)


def test_a_second_backward_pass_is_refused_where_torchrec_would_update_twice(wrap):
    tables = bags()
    _apply_optimizer_in_backward(torch.optim.SGD, tables.parameters(), {"lr": 1})
    wrap(convert_embeddings(tables))
    (tables(features_of(0)).values() + tables(features_of(1)).values()).sum().backward()
    with pytest.raises(blockmap.BadInput, match="has an optimizer for every backward pass"):
        tables(features_of(2)).values().sum().backward()


class Trained(nn.Module):
    """It returns what a pipeline expects."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.bags = bags()
        self.head = nn.Linear(self.bags(features_of(0)).values().shape[1], 1)

    def forward(self, features):
        loss = self.head(self.bags(features).values()).square().mean()
        return loss, loss.detach()


def by_torchrecs_recipe(in_job):
    model = Trained()
    _apply_optimizer_in_backward(torch.optim.Adagrad, model.bags.parameters(), {"lr": 0.2})
    if in_job:
        convert_embeddings(model)
    dense = dict(in_backward_optimizer_filter(model.named_parameters()))
    assert list(dense) == ["head.weight", "head.bias"]
    given = CombinedOptimizer([KeyedOptimizerWrapper(dense, torch.optim.Adam)])
    optimizer = DistributedOptimizer(given, model) if in_job else given
    pipeline = TrainPipelineSparseDist(model, optimizer, torch.device("cpu"))
    batches = map(features_of, range(STEPS))
    for _ in range(STEPS):
        pipeline.progress(batches)
    weights = copy.deepcopy(dict(model.state_dict()))
    if in_job:
        assert not any(v.trainer_update_reason for v in optimizer.plan.block_map.variables.values())
        assert given.state_dict()["state"][0]["step"] == STEPS
        optimizer.load_state_dict(optimizer.state_dict())
        optimizer.close()
    return weights


def test_torchrecs_wrappers_filter_and_pipeline_work_as_in_its_examples():
    torch.testing.assert_close(by_torchrecs_recipe(True), by_torchrecs_recipe(False))


def test_a_wrapper_that_does_more_goes_around_ours():
    model = convert_embeddings(Trained())
    named = dict(model.named_parameters())
    warming = WarmupOptimizer(KeyedOptimizerWrapper(dict(named), torch.optim.SGD), stages=[])
    with pytest.raises(blockmap.BadInput, match="TorchRec's WarmupOptimizer; wrap the PyTorch"):
        DistributedOptimizer(warming, model)
    keyed = KeyedOptimizerWrapper(named, lambda p: DistributedOptimizer(torch.optim.SGD(p), model))
    model(features_of(0))[0].backward()
    WarmupOptimizer(keyed, stages=[]).step()
    assert keyed._optimizer.steps == 1
    keyed._optimizer.close()


def test_quantization_finds_a_converted_collection(wrap):
    ours = convert_embeddings(Trained())
    wrap(ours)
    got, expected = (quantize_embeddings(m, torch.qint8, inplace=False) for m in (ours, Trained()))
    assert got.state_dict()["bags.embedding_bags.users.weight"].dtype == torch.uint8
    assert torch.equal(got(features_of(0))[0], expected(features_of(0))[0])


def test_a_restored_model_has_nothing_of_blockmap():
    model = blockmap.torch.restore_embeddings(convert_embeddings(Model()))
    assert b"blockmap" not in pickle.dumps(model)
    assert torch.equal(model(features_of(0)), Model()(features_of(0)))
