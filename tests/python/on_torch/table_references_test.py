"""What a script holds of a table's weight from before the conversion or the job."""

import pytest
import torch
from jobs import assert_close
from torch import nn, optim
from torch_cases import Net, batch, loss_of, plain, seeded, values_of, wrapped

import blockmap
from blockmap.torch import Embedding, convert_embeddings


def train_with_kept_tensors(wrap, has_graph):
    model = Net(sparse=wrap is wrapped)
    weight = model.table.weight
    views = [weight.detach()[1:].T, weight.data]
    graph = [weight[2:], weight.sum()] if has_graph else []
    convert_embeddings(model)
    later = model.table.weight.detach()[1:]
    later[3].fill_(2)
    views[0][0].mul_(0.5)
    views += [later, later.T[1:], *model.table.weight.data.chunk(2)]
    optimizer = wrap(optim.SGD(model.parameters(), lr=0.1), model)
    for step in range(3):
        optimizer.zero_grad()
        penalty = weight.square().sum() + (views[0] ** 2).mean()
        (loss_of(model, *batch(step)) + 0.1 * penalty).backward()
        optimizer.step()
    views += graph[:1]
    return values_of(model) | {str(i): v.detach().clone().numpy() for i, v in enumerate(views)}


@pytest.mark.parametrize("has_graph", [False, True])
def test_a_kept_weight_and_its_views_are_the_table(has_graph):
    assert_close(*(seeded(train_with_kept_tensors, wrap, has_graph) for wrap in (wrapped, plain)))


def test_the_weight_keeps_its_identity_and_attributes():
    table = nn.Embedding(4, 2, sparse=True)
    weight = table.weight
    weight.is_exempt = True
    assert convert_embeddings(table).weight is weight
    assert weight.is_exempt
    assert isinstance(weight, nn.Parameter)


def test_a_view_of_a_frozen_weight_follows_it_once_it_trains():
    table = nn.Embedding.from_pretrained(torch.ones(3, 1), sparse=True)
    view = table.weight[1:]
    optimizer = wrapped(optim.SGD(convert_embeddings(table).parameters(), lr=1), table)
    table.requires_grad_()(torch.tensor(2)).backward()
    optimizer.step()
    assert view.tolist() == [[1], [0]]


def test_a_tensor_that_cannot_follow_is_refused_before_anything_is_converted():
    flat = torch.ones(6, 2)
    table = nn.Embedding.from_pretrained(flat[1:], freeze=False, sparse=True)
    with pytest.raises(blockmap.BadInput, match=r"\[6, 2\] shares memory with weight.*clone"):
        convert_embeddings(table)
    assert type(table) is nn.Embedding


def test_an_array_of_the_first_values_is_refused_while_it_is_kept():
    table = Embedding(4, 2)
    array = table.weight.detach()[1:].numpy()[1:]
    array[:] = 3
    with pytest.raises(blockmap.BadInput, match=r"NumPy array .* 'weight'.*copy\(\)"):
        wrapped(optim.SGD(table.parameters()), table)
    del array
    wrapped(optim.SGD(table.parameters()), table)
    assert table(torch.tensor(2)).tolist() == [3, 3]
