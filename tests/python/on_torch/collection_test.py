"""Our kernels for bags, in collections and in single modules, against PyTorch's own."""

import copy
import json

import numpy as np
import pytest
import torch
from jobs import Launcher
from torch import nn
from torch.nn import functional

import blockmap
from blockmap.torch import DistributedOptimizer

ROWS, BATCH, STEPS = 40, 9, 4
# For each table: its width and its other arguments.
TABLES = {
    "sum": (16, {"mode": "sum"}),
    "mean": (7, {"mode": "mean"}),
    "padded": (35, {"mode": "mean", "padding_idx": 3}),
    "last": (1, {"mode": "sum", "include_last_offset": True}),
    "max": (2, {"mode": "max"}),
    "weighed": (4, {"mode": "sum"}),
    "frozen": (3, {"mode": "sum"}),
}
FEATURES = {
    **{name: name for name in TABLES},
    "sum again": "sum",
    "one id": "sum",
    "mean again": "mean",
}


def first_rows(name, dtype=torch.float32):
    generator = torch.Generator().manual_seed(len(name))
    return torch.randn(ROWS, TABLES[name][0], generator=generator).to(dtype)


def our_table(name, *, is_hashed=False, dtype=torch.float32):
    width, options = TABLES[name]
    table = blockmap.torch.EmbeddingBag(None if is_hashed else ROWS, width, dtype=dtype, **options)
    keys = {"weight@keys": torch.arange(ROWS)} if is_hashed else {}
    table.load_state_dict({"weight": first_rows(name, dtype), **keys})
    table.weight.requires_grad_(name != "frozen")
    return table


def plain_table(name, dtype=torch.float32):
    rows, options = first_rows(name, dtype), TABLES[name][1]
    return nn.EmbeddingBag.from_pretrained(rows, freeze=name == "frozen", **options)


def features_of(seed, dtype=torch.float32):
    generator = torch.Generator().manual_seed(seed)

    def ids(*shape):
        return torch.randint(ROWS // 2, shape, generator=generator)

    def ragged(*, with_last=False):
        sizes = torch.randint(5, (BATCH,), generator=generator)
        bounds = functional.pad(sizes.cumsum(0), (1, 0))
        return ids(int(bounds[-1])), bounds if with_last else bounds[:-1]

    weighed = ragged()
    return {
        "sum": ids(BATCH, 6)[:, ::2],
        "mean": ragged(),
        "padded": ids(BATCH, 3) % 5,
        "last": tuple(each.int() for each in ragged(with_last=True)),
        "max": ids(BATCH, 2),
        "weighed": (*weighed, torch.rand(len(weighed[0]), generator=generator).to(dtype)),
        "frozen": ids(BATCH, 2),
        "sum again": ragged(),
        "one id": ids(BATCH),
        "mean again": ids(BATCH, 3),
    }


def arguments_of(given):
    if isinstance(given, tuple):
        return given
    return (given[:, None] if given.dim() == 1 else given,)


def through_pytorch(table, ids, offsets=None, weights=None):
    """A row for each id comes from the pservers, and PyTorch does the rest."""
    flat = ids.reshape(-1)
    places, padding = torch.arange(len(flat), dtype=ids.dtype), None
    if table.padding_idx is not None and (flat == table.padding_idx).any():
        padding = int(places[flat == table.padding_idx][0])
        places[flat == table.padding_idx] = padding
    return functional.embedding_bag(
        places.reshape(ids.shape),
        table.weight.look_up(flat, is_sparse=True),
        offsets,
        mode=table.mode,
        per_sample_weights=weights,
        include_last_offset=table.include_last_offset,
        padding_idx=padding,
    )


class Model(nn.Module):
    def __init__(self, way, dtype=torch.float32, **options):
        super().__init__()
        self.way = way
        if way == "plain":
            self.tables = nn.ModuleDict({name: plain_table(name, dtype) for name in TABLES})
        else:
            tables = {name: our_table(name, dtype=dtype, **options) for name in TABLES}
            self.all = blockmap.torch.EmbeddingBagCollection(tables, FEATURES)
        torch.manual_seed(0)
        self.head = nn.Linear(sum(TABLES[each][0] for each in FEATURES.values()), 1, dtype=dtype)

    def pooled(self, features):
        if self.way == "collection":
            return self.all(features)
        if self.way == "started":
            first, other = (
                self.all.start(features),
                self.all.start(features_of(99, self.head.weight.dtype)),
            )
            self.all.tables["sum"](torch.tensor([[ROWS - 1]]))
            other.wait()
            return first.wait()
        tables = self.tables if self.way == "plain" else self.all.tables
        call = through_pytorch if self.way == "pytorch" else lambda table, *given: table(*given)
        return torch.cat(
            [call(tables[t], *arguments_of(features[f])) for f, t in FEATURES.items()], 1
        )

    def forward(self, features):
        return self.head(self.pooled(features).tanh()).square().mean()


def weights_of(model):
    state = {name.removeprefix("all."): value for name, value in model.state_dict().items()}
    for name in [name.removesuffix("@keys") for name in state if name.endswith("@keys")]:
        state[name] = state[name][state.pop(f"{name}@keys").argsort()]
    return {name: value.numpy().copy() for name, value in state.items()}


def train(way, dtype=torch.float32, ranks=None, **options):
    """Each step has two backward passes, the second of which adds to a gradient."""
    model = Model(way, dtype, **options)
    optimizer = torch.optim.SGD([each for each in model.parameters() if each.requires_grad], 0.01)
    if way != "plain":
        optimizer = DistributedOptimizer(optimizer, model)
    ranks = ranks or [blockmap.rank()]
    for step in range(STEPS):
        optimizer.zero_grad()
        for seed in (100 * rank + 2 * step + part for rank in ranks for part in range(2)):
            (model(features_of(seed, dtype)) / len(ranks)).backward()
        optimizer.step()
    weights = weights_of(model)
    if way != "plain":
        optimizer.close()
    return weights


def train_every_way():
    blockmap.configure(min_block_size=8)
    ways = {way: train(way) for way in ("pytorch", "modules", "collection", "started")}
    return ways | {"hashed": train("collection", is_hashed=True)}


@pytest.fixture(scope="module")
def ways(tmp_path_factory):
    return Launcher(tmp_path_factory.mktemp("jobs")).results(train_every_way, pservers=3)[0]


@pytest.mark.parametrize("way", ["modules", "collection", "started", "hashed"])
def test_our_kernels_give_the_bits_of_pytorchs(ways, way):
    for name, expected in ways["pytorch"].items():
        np.testing.assert_array_equal(ways[way][name], expected, name)


def test_two_trainers_equal_one_plain_process(ways):
    for name, expected in train("plain", ranks=[0, 1]).items():
        np.testing.assert_allclose(ways["collection"][name], expected, atol=2e-6, err_msg=name)
    assert not np.array_equal(ways["collection"]["tables.sum.weight"], first_rows("sum"))


def test_float64():
    ours = train("collection", torch.float64)
    for name, expected in train("plain", torch.float64, [0]).items():
        np.testing.assert_allclose(ours[name], expected, atol=1e-13, err_msg=name)


@pytest.fixture
def wrapped():
    model = Model("collection")
    optimizer = DistributedOptimizer(torch.optim.SGD(model.parameters(), 0.1), model)
    yield model
    optimizer.close()


def test_it_works_before_its_job_and_as_a_copy():
    model, features = Model("collection"), features_of(0)
    expected = Model("plain").pooled(features)
    torch.testing.assert_close(model.pooled(features), expected)
    optimizer = DistributedOptimizer(torch.optim.SGD(model.parameters(), 0.1), model)
    twin = copy.deepcopy(model)
    optimizer.close()
    torch.testing.assert_close(twin.pooled(features), expected)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"sum": torch.full((BATCH, 1), ROWS)}, "id 40 is out of range: 'all.tables.sum.weight'"),
        ({"sum": torch.ones(BATCH, 1)}, "ids must be int32 or int64, not float32"),
        ({"mean": torch.ones(BATCH + 1, 1).long()}, "'mean' has 10 bags, and 'sum' has 9"),
        ({"mean": (torch.arange(9), torch.arange(9).flip(0))}, "offsets must rise from 0"),
        ({"mean": ()}, "as ids, .ids, offsets. or"),
    ],
)
def test_a_bad_feature_is_refused_and_the_next_lookup_works(wrapped, change, message):
    with pytest.raises(blockmap.BadInput, match=message):
        wrapped.all(features_of(0) | change)
    torch.testing.assert_close(wrapped.all(features_of(1)), Model("plain").pooled(features_of(1)))


def test_a_missing_feature_or_table_is_named(wrapped):
    with pytest.raises(blockmap.BadInput, match="the feature 'sum' is missing"):
        wrapped.all({})
    with pytest.raises(blockmap.BadInput, match="names the table 'b', which is not given"):
        blockmap.torch.EmbeddingBagCollection({"a": our_table("sum")}, {"x": "b"})


def test_sequences_give_each_id_its_row_and_an_unused_one_has_no_gradient():
    plain = {
        name: nn.Embedding.from_pretrained(first_rows(name), False, 1) for name in ("sum", "mean")
    }
    tables = blockmap.torch.EmbeddingCollection(
        {
            k: blockmap.torch.Embedding.from_pretrained(
                v.weight.detach().clone(), False, padding_idx=1
            )
            for k, v in plain.items()
        },
        {"clicks": "sum", "target": "sum", "unused": "mean"},
    )
    optimizer = DistributedOptimizer(torch.optim.SGD(tables.parameters(), 0.1), tables)
    ids = {"clicks": torch.tensor([[1, 2, 2], [5, 1, 0]]), "target": torch.tensor([2, 7])}
    rows = tables(ids | {"unused": torch.tensor(3)})
    expected = {name: plain["sum"](each) for name, each in ids.items()}
    torch.testing.assert_close(rows, expected | {"unused": plain["mean"].weight[3]})
    for each in (rows, expected):
        (each["clicks"] * each["target"][:, None]).sum().backward()
    torch.testing.assert_close(
        tables.tables["sum"].weight.grad.to_dense(), plain["sum"].weight.grad
    )
    assert tables.tables["mean"].weight.grad is None
    optimizer.close()


def train_rounded(dtype):
    blockmap.configure(min_block_size=8, transit_dtype=dtype)
    return train("collection"), train("collection", is_hashed=True)


def test_rounding_in_transit_gives_the_same_bits_on_any_layout_and_transport(ways, tmp_path):
    launcher = Launcher(tmp_path)
    rounded, hashed = launcher.results(train_rounded, "bfloat16")[0]
    over_tcp = launcher.results(train_rounded, "bfloat16", pservers=3, flags=["--transport=tcp"])[0]
    for name, exact in ways["collection"].items():
        for other in (hashed, *over_tcp):
            np.testing.assert_array_equal(other[name], rounded[name], name)
        np.testing.assert_allclose(rounded[name], exact, atol=0.01)
        assert np.array_equal(rounded[name], exact) == ("frozen" in name)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_rows_and_gradients_are_rounded_as_pytorch_rounds_and_stored_whole(dtype):
    def rounded(values):
        return values.to(getattr(torch, dtype)).float()

    blockmap.configure(transit_dtype=dtype)
    rows, gradient = first_rows("padded"), first_rows("padded").flip(0) * 1e-5
    table = blockmap.torch.Embedding.from_pretrained(rows.clone(), freeze=False)
    optimizer = DistributedOptimizer(torch.optim.SGD(table.parameters(), 1.0), table)
    looked_up = table(torch.arange(ROWS))
    assert torch.equal(looked_up, rounded(rows))
    looked_up.backward(gradient)
    optimizer.step()
    assert torch.equal(table.state_dict()["weight"], rows - rounded(gradient))
    optimizer.close()


def train_once():
    train("collection")


def test_a_trace_has_each_trainers_lookups_waits_and_steps(tmp_path):
    Launcher(tmp_path).results(train_once, flags=[f"--trace={tmp_path / 'trace.json'}"])
    events = json.loads((tmp_path / "trace.json").read_text())
    events = events["traceEvents"] if isinstance(events, dict) else events
    roles = {e["pid"]: e["args"]["name"] for e in events if e.get("name") == "process_name"}
    for rank in range(2):
        names = [e.get("name") for e in events if roles.get(e.get("pid")) == f"trainer {rank}"]
        assert (names.count("look up"), names.count("step")) == (2 * STEPS, STEPS)
        assert {"wait", "pool", "push rows"} <= set(names)


class Doubled(blockmap.torch.Embedding):
    def forward(self, ids):
        return 2 * super().forward(ids)


def test_a_tables_hook_or_own_forward_acts_in_a_collection():
    tables = {"hooked": blockmap.torch.Embedding(9, 2), "doubled": Doubled(9, 2)}
    model = nn.ModuleList(blockmap.torch.EmbeddingCollection({k: v}) for k, v in tables.items())
    tables["hooked"].register_forward_hook(lambda _, __, rows: 2 * rows)
    optimizer = DistributedOptimizer(torch.optim.SGD(model.parameters(), 0.1), model)
    ids = torch.tensor([1, 5])
    for collection, (name, table) in zip(model, tables.items(), strict=True):
        assert torch.equal(collection({name: ids})[name], 2 * table.state_dict()["weight"][ids])
    optimizer.close()


def test_functional_call_looks_up_in_the_weight_that_it_is_given():
    table = blockmap.torch.EmbeddingBag(9, 2, mode="sum")
    optimizer = DistributedOptimizer(torch.optim.SGD(table.parameters(), 0.1), table)
    other = torch.ones(9, 2, requires_grad=True)
    pooled = torch.func.functional_call(table, {"weight": other}, torch.tensor([[1, 1, 4]]))
    pooled.sum().backward()
    assert pooled.tolist() == [[3, 3]]
    assert other.grad[:, 0].tolist() == [0, 2, 0, 0, 1, 0, 0, 0, 0]
    assert table.weight.grad is None
    optimizer.close()
