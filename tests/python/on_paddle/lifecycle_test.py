"""A layer is changed and served after its first job."""

import numpy as np
import paddle
import pytest
from paddle import nn
from paddle_cases import arrays
from serving import export, serving
from static_cases import ROWS, classifier_of, train_in_job

import blockmap
from blockmap.paddle import DistributedOptimizer, Embedding, connect, load_export

IDS = np.arange(12)  # Steps bring those below 8.


class Clicks(nn.Layer):
    def __init__(self, seed, items=12, has_extra=False):
        super().__init__()
        paddle.seed(seed)
        self.users = Embedding(None, 3, optimizer="adagrad", learning_rate=0.1)
        self.items = Embedding(items, 3)
        self.head = nn.Sequential(nn.BatchNorm1D(3), nn.Linear(3, 1))
        self.extra = nn.Linear(3, 3) if has_extra else None

    def forward(self, ids):
        x = self.users(-ids) + self.items(ids)
        return self.head(x if self.extra is None else self.extra(x))


def scores_of(model):
    model.eval()
    with paddle.no_grad():
        return model(paddle.to_tensor(IDS)).numpy().tolist()


def wrapped(model):
    return DistributedOptimizer(paddle.optimizer.Adagrad(0.1, parameters=model.parameters()), model)


@pytest.fixture
def trained(tmp_path):
    """The scores after steps 1 and 2, and the last values."""
    blockmap.configure(checkpoints=tmp_path / "saved", pservers=2)
    model, scores = Clicks(0), []
    optimizer = wrapped(model)
    for step in range(2):
        model.train()
        (model(paddle.to_tensor(IDS[3 * step : 3 * step + 5])) - 1).square().mean().backward()
        optimizer.step()
        optimizer.clear_grad()
        optimizer.save_checkpoint()
        scores.append(scores_of(model))
    values = arrays(model)
    optimizer.close()
    return scores, values


def test_an_export_its_delta_and_a_server_predict_as_the_trainer(trained, tmp_path):
    scores, saved, model = trained[0], tmp_path / "saved", Clicks(1)
    delta = export(saved, tmp_path / "delta", "--since", saved / "step-1")
    with pytest.raises(blockmap.BadInput, match="first load a whole export"):
        load_export(model, delta)
    assert load_export(model, export(saved / "step-1", tmp_path / "whole")) == 1
    assert scores_of(model) == scores[0]
    assert load_export(model, delta) == 2
    assert scores_of(model) == scores[1]
    with serving(saved / "step-1", tmp_path / "log") as addresses:
        connect(model, addresses[0])
        assert scores_of(model) == scores[0]


def test_a_larger_model_keeps_what_is_common(trained, tmp_path):
    blockmap.configure(checkpoints=tmp_path / "second", continue_from=tmp_path / "saved")
    model = Clicks(1, items=20, has_extra=True)
    fresh = model.extra.weight.numpy()
    wrapped(model)
    got = arrays(model)
    for name, want in trained[1].items():
        assert got[name][: len(want)].tolist() == want.tolist(), name
    assert got["extra.weight"].tolist() == fresh.tolist()
    assert got["items.weight"][12:].all()


class Adam(paddle.optimizer.Adam):
    """Trainers run it, since it has a step of its own."""

    def step(self):
        super().step()


def test_a_trainers_optimizer_keeps_its_state_in_another_place_and_as_it_grows(tmp_path):
    def step(layer, optimizer, gradient):
        (layer.bias * gradient).sum().backward()
        optimizer.step()
        optimizer.clear_grad()

    plain = nn.Linear(1, 1)
    optimizer = Adam(0.1, parameters=plain.parameters())
    for gradient in (1, -3):
        step(plain, optimizer, gradient)

    blockmap.configure(checkpoints=tmp_path / "first")
    model = nn.LayerDict({"old": nn.Linear(1, 1)})
    optimizer = DistributedOptimizer(Adam(0.1, parameters=model.parameters()), model)
    step(model["old"], optimizer, 1)
    optimizer.close()
    blockmap.configure(
        checkpoints=tmp_path / "second", continue_from=tmp_path / "first", leave_out="old.weight"
    )
    model = nn.LayerDict({"new": nn.Linear(1, 1), "old": nn.Linear(1, 2)})
    both = [Adam(0.1, parameters=each.parameters()) for each in model.values()]
    step(model["old"], DistributedOptimizer(both, model), -3)
    assert model["old"].bias.numpy()[0] == pytest.approx(plain.bias.item())


class Adagrad(paddle.optimizer.Adagrad):
    """Trainers run it, since it has a step of its own."""

    def step(self):
        super().step()


def test_new_rows_get_the_first_state_of_any_optimizer_beside_the_old_rows_own(tmp_path):
    for size, settings in ((1, {}), (2, {"continue_from": tmp_path / "1"})):
        blockmap.configure(checkpoints=tmp_path / str(size), **settings)
        model = nn.Embedding(size, 2)
        inner = Adagrad(1.0, parameters=model.parameters(), initial_accumulator_value=7)
        optimizer, before = DistributedOptimizer(inner, model), model.weight.numpy()
        (model.weight * 3).sum().backward()
        optimizer.step()
        moved = before - model.weight.numpy()
        optimizer.close()
    assert moved[:, 0] == pytest.approx([3 / (7 + 9 + 9) ** 0.5, 3 / (7 + 9) ** 0.5])


def test_a_static_program_gains_a_layer_and_rows(tmp_path):
    def program(rows, has_extra):
        def model(given):
            x = nn.Embedding(rows, 4, sparse=True, weight_attr="table")(given.ids).sum(1) + given.x
            if has_extra:
                x = nn.Linear(4, 4, weight_attr="extra", bias_attr=False)(x)
            return nn.Linear(4, 4, weight_attr="head", bias_attr=False)(x)

        return classifier_of(model, lambda: paddle.optimizer.Adagrad(0.1))

    blockmap.configure(checkpoints=tmp_path / "first", pservers=2)
    first, _ = train_in_job(program(ROWS, has_extra=False), steps=3)
    blockmap.configure(checkpoints=tmp_path / "second", continue_from=tmp_path / "first")
    second, _ = train_in_job(program(ROWS + 5, has_extra=True), steps=0)
    for name in ("table", "head", "table_moment_0", "head_moment_0"):
        assert first[name].any()
        assert second[name][:ROWS].tolist() == first[name].tolist(), name
    assert second["extra"].all()
    assert second["table"][ROWS:].all()
    assert not second["table_moment_0"][ROWS:].any()
