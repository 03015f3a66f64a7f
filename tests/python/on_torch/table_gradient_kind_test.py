"""An optimizer on the trainers gets a table's gradient sparse or dense, as in plain PyTorch."""

import pytest
import torch
from jobs import assert_close
from torch import nn, optim
from torch_cases import Net, batch, loss_of, own_batch, plain, seeded, train, values_of, wrapped

from blockmap.torch import Embedding, convert_embeddings


class Branching(optim.Adam):
    """It takes longer steps along a sparse gradient."""

    @torch.no_grad()
    def step(self):
        for each in self.param_groups[0]["params"]:
            each.sub_(each.grad.to_dense(), alpha=0.3 if each.grad.is_sparse else 0.1)


IDS = torch.tensor([1, 4])
OTHER_USES = [
    lambda weight: 0,
    lambda weight: weight.square().mean(),
    lambda weight: weight.detach().sum(),
    lambda weight: weight[IDS].sum(),
    lambda weight: nn.functional.embedding(IDS, weight, sparse=True).sum(),
    lambda weight: nn.functional.embedding(IDS, weight).sum(),
    lambda weight: 0,
]


def train_with_other_uses(wrap, batches):
    model = seeded(Net, sparse=True)
    model = convert_embeddings(model) if wrap is wrapped else model
    optimizer = wrap(Branching(model.parameters()), model)
    for step, use in enumerate(OTHER_USES):
        optimizer.zero_grad()
        (loss_of(model, *batches(step)) + 0.1 * use(model.table.weight)).backward()
        optimizer.step()
    return values_of(model)


def train_together():
    return train_with_other_uses(wrapped, own_batch)


def test_a_scripts_own_optimizer_takes_the_branch_that_it_takes_in_pytorch(launcher):
    want = train_with_other_uses(plain, batch)
    for got in [train_with_other_uses(wrapped, batch), *launcher.results(train_together)]:
        assert_close(got, want)


@pytest.mark.parametrize(("options", "want"), [({}, -0.1), ({"sparse": True}, -0.3)])
def test_a_table_that_is_not_converted_follows_its_argument(options, want):
    table = Embedding(5, 1, initializer=("constant", 0), **options)
    optimizer = wrapped(Branching(table.parameters()), table)
    table(IDS).sum().backward()
    optimizer.step()
    assert table(IDS[0]).item() == pytest.approx(want)


@pytest.mark.parametrize("kind", [optim.Adam, optim.NAdam, optim.SGD])
def test_a_subclass_may_call_a_step_that_takes_only_dense_gradients(kind):
    class Doubling(kind):
        def step(self):
            for each in self.param_groups[0]["params"]:
                each.grad = each.grad * 2
            super().step()

    def run(wrap):
        model = convert_embeddings(seeded(Net, sparse=wrap is wrapped))
        return train(model, wrap(Doubling(model.parameters(), 0.01, weight_decay=0.1), model))

    assert_close(run(wrapped), run(plain))
