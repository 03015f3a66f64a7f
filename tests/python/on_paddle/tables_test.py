"""Embedding and EmbeddingBag, whose tables only the pservers hold."""

import copy

import numpy as np
import paddle
import pytest
from jobs import assert_close
from paddle import nn
from paddle.optimizer import SGD
from paddle_cases import Net, arrays, train

import blockmap
from blockmap.paddle import DistributedOptimizer, Embedding, EmbeddingBag, convert_embeddings

VALUES = np.random.default_rng(0).normal(size=(10, 3)).astype("f")


def join(model):
    return DistributedOptimizer(SGD(1.0, model.parameters()), model)


@pytest.mark.parametrize("kind", [Embedding, nn.Embedding])
def test_only_rows_are_sent(kind):
    blockmap.configure(checkpoints=False)  # Else the script's state would travel too.
    table = kind(100_000, 8, sparse=True)
    optimizer = join(table)
    client = optimizer._replica.client
    before = client.traffic()[0]
    table(paddle.to_tensor([5, 99_999, 5])).sum().backward()
    optimizer.step()
    assert 0 < client.traffic()[0] - before < 2_000
    variable = optimizer.plan.block_map.variables["weight"]
    assert (variable.push_rows, variable.pull_rows) == (True, kind is Embedding)


def test_a_lazy_table_is_never_allocated_and_keeps_its_options():
    attribute = paddle.ParamAttr(initializer=nn.initializer.Constant(2), learning_rate=0.5)
    with paddle.LazyGuard():
        model = nn.Sequential(nn.Embedding(10, 3, weight_attr=attribute))
        huge = nn.Embedding(10**9, 1000)
    assert convert_embeddings(huge).weight.shape == [10**9, 1000]
    for tensor in convert_embeddings(model).parameters():
        tensor.initialize()
    optimizer = join(model.to("cpu"))
    model(paddle.to_tensor([4, 4])).sum().backward()
    optimizer.step()
    assert model.state_dict()["0.weight"].numpy()[:, 0].tolist() == [2, 2, 2, 2, 1, 2, 2, 2, 2, 2]
    assert not paddle.Tensor._is_initialized(model[0].weight)


def test_initializers_and_files(tmp_path):
    np.save(tmp_path / "table.npy", VALUES)
    choices = {
        "default": (None, 0, (2 / 1008) ** 0.5),
        "tuple": (("normal", 3, 2), 3, 2),
        "normal": (nn.initializer.Normal(3, 2), 3, 2),
        "truncated": (nn.initializer.TruncatedNormal(3, 2), 3, 2 * 0.88),
        "uniform": (nn.initializer.Uniform(1, 4), 2.5, 3 / 12**0.5),
        "xavier": (nn.initializer.XavierNormal(4, 4), 0, 0.5),
    }
    tables = {name: Embedding(1000, 8, initializer=each[0]) for name, each in choices.items()}
    model = nn.LayerDict(tables | {"file": Embedding(10, 3, file=tmp_path / "table.npy")})
    join(model)
    np.testing.assert_array_equal(model["file"].weight.numpy(), VALUES)
    for name, (_, mean, deviation) in choices.items():
        values = tables[name].weight.numpy()
        assert values.mean() == pytest.approx(mean, abs=deviation / 10), name
        assert values.std() == pytest.approx(deviation, rel=0.05), name


def test_paddles_seed_decides_the_first_rows():
    def rows(seed):
        paddle.seed(seed)
        table = Embedding(10, 3)
        paddle.seed(0)
        join(table)
        return table.weight.numpy().tolist()

    assert rows(1) == rows(1) != rows(2)


def test_a_table_with_its_own_optimizer_moves_only_with_the_optimizer_that_has_it():
    def make():
        return Embedding(4, 1, initializer=("constant", 0), optimizer="sgd", learning_rate=1.0)

    owned, loose, head = make(), make(), nn.Linear(1, 1)
    owner, other = SGD(0.1, owned.parameters()), SGD(0.1, head.parameters())
    DistributedOptimizer([owner, other], nn.LayerList([owned, loose, head]))
    ids = paddle.to_tensor([2])
    (owned(ids) + loose(ids)).sum().backward()
    other.step()
    assert (owned(ids).item(), loose(ids).item()) == (0, -1)
    for _ in range(2):
        owner.step()
        assert (owned(ids).item(), loose(ids).item()) == (-1, -1)


def plain_bags(table, mode, bags, weights):
    rows = []
    for bag in bags:
        kept = [table[id_] * weights[place] for place, id_ in bag if id_ != 2]
        rows.append(getattr(paddle.stack(kept), mode)(0) if kept else paddle.zeros([3]))
    return paddle.stack(rows)


def test_bags_give_the_values_and_gradients_of_plain_arithmetic():
    modes = ("sum", "mean", "max")
    model = nn.LayerDict({mode: EmbeddingBag(10, 3, mode=mode, padding_idx=2) for mode in modes})
    model.set_state_dict({f"{mode}.weight": VALUES for mode in modes})
    optimizer = join(model)
    ids, offsets = [1, 2, 4, 2, 9, 4, 7], [0, 3, 3, 4]
    bags = [list(enumerate(ids))[a:b] for a, b in zip(offsets, [*offsets[1:], 7], strict=True)]
    want = {}
    for mode, layer in model.items():
        table = paddle.to_tensor(VALUES, stop_gradient=False)
        weights = np.linspace(1, 2, 7, dtype="f") if mode == "sum" else np.ones(7, "f")
        ours, theirs = (paddle.to_tensor(weights, stop_gradient=False) for _ in range(2))
        got = layer(*map(paddle.to_tensor, (ids, offsets)), ours if mode == "sum" else None)
        plain = plain_bags(table, mode, bags, theirs)
        np.testing.assert_allclose(got, plain, 1e-5)
        if mode != "sum":
            np.testing.assert_allclose(layer(paddle.to_tensor([[9, 4, 7]])), plain[3:], 1e-5)
        only_padding = layer(paddle.to_tensor([[2]]))
        assert only_padding.tolist() == [[0, 0, 0]]
        (got.square().sum() + plain.square().sum() + only_padding.sum()).backward()
        want[f"{mode}.weight"] = VALUES - table.grad.numpy()
        if mode == "sum":
            np.testing.assert_allclose(ours.grad, theirs.grad, 1e-5)
    optimizer.step()
    assert_close(arrays(model), want)
    for offsets in ([1, 3], [0, 4, 3], [0, 8]):
        with pytest.raises(blockmap.BadInput, match="offsets must rise from 0"):
            model["sum"](paddle.to_tensor(ids), paddle.to_tensor(offsets))


def test_a_state_dict_holds_the_table_or_fails(tmp_path):
    model, plain = Net("remote"), Net("sparse")
    optimizer = join(model)
    train(model, optimizer, [0])
    for use_hook in (True, False):
        paddle.save(model.state_dict(use_hook=use_hook), str(tmp_path / "model"))
        plain.set_state_dict(paddle.load(str(tmp_path / "model")))
        assert_close(arrays(plain), arrays(model))
    fresh = arrays(Net("sparse"))
    assert not np.allclose(arrays(plain)["table.weight"], fresh["table.weight"])
    model.set_state_dict(fresh)
    assert_close(arrays(model), fresh)
    with pytest.raises(blockmap.BadInput, match="the pservers hold"):
        copy.deepcopy(model)
    optimizer.close()
    with pytest.raises(blockmap.BadInput, match="the job is over"):
        model.state_dict()


def test_what_is_added_to_the_layer_is_saved_too():
    table = Embedding(10, 3)
    table.projection = nn.Linear(3, 1)
    join(table.to("cpu"))
    assert list(table.state_dict()) == ["weight", "projection.weight", "projection.bias"]


def test_a_converted_table_is_an_embedding_with_its_hooks():
    model = nn.Sequential(nn.Embedding(10, 3, sparse=True))
    model[0].register_forward_pre_hook(lambda _, inputs: inputs[0] + 1)
    doubling = model[0].register_forward_post_hook(lambda _, __, rows: rows * 2)
    values = np.arange(30, dtype="f").reshape(10, 3)
    for layer in convert_embeddings(model).sublayers():
        if isinstance(layer, nn.Embedding):
            nn.initializer.Assign(values)(layer.weight)
    join(model)
    np.testing.assert_array_equal(model(paddle.to_tensor([4])), values[5:6] * 2)
    doubling.remove()
    np.testing.assert_array_equal(model(paddle.to_tensor([4])), values[5:6])


def test_a_table_in_a_model_of_16_bits_rounds_its_rows_and_keeps_its_own_precision():
    table = Embedding(10, 1, initializer=("constant", 1)).to(dtype="bfloat16")
    optimizer = DistributedOptimizer(SGD(2**-12, table.parameters()), table)
    rows = table(paddle.to_tensor([3]))
    assert rows.dtype == paddle.bfloat16
    rows.astype("float32").sum().backward()
    optimizer.step()
    assert table.weight.numpy()[3] == 1 - 2**-12


def test_a_loaded_state_takes_a_table_to_the_next_job():
    table = Embedding(10, 1, initializer=("constant", 1))
    for _ in range(2):
        optimizer = DistributedOptimizer(SGD(0.25, table.parameters()), table)
        table(paddle.to_tensor([3])).sum().backward()
        optimizer.step()
        optimizer.clear_grad()
        state = table.state_dict()
        optimizer.close()
        with pytest.raises(blockmap.BadInput, match="load the state before you wrap again"):
            DistributedOptimizer(SGD(0.25, table.parameters()), table)
        table.set_state_dict(state)
    assert state["weight"][3] == 0.5


def test_misuse_is_named():
    table = Embedding(10, 3)
    for action, complaint in [
        (lambda: Embedding(10, 3, max_norm=1.0), "max_norm"),
        (lambda: Embedding(10, 3, padding_idx=10), "padding_idx 10"),
        (lambda: Embedding(10, 3, initializer=nn.initializer.Orthogonal()), "Orthogonal"),
        (lambda: table(paddle.to_tensor([1])), "wrap the model's optimizer first"),
        (lambda: table.to(dtype="float64"), "keeps the dtype"),
        (lambda: join(table) and table(paddle.to_tensor([10])), "id 10"),
        (lambda: table(paddle.ones([1])), "int32 or int64"),
        (lambda: nn.initializer.Constant(1)(table.weight) or table.state_dict(), "in place"),
    ]:
        with pytest.raises(blockmap.BadInput, match=complaint):
            action()
