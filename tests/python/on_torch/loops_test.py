"""Loops as users write them end as they do without blockmap."""

import copy

import pytest
import torch
from jobs import assert_close
from torch import nn, optim
from torch.optim import lr_scheduler
from torch_cases import STEPS, Net, batch, loss_of, plain, seeded, train, values_of, wrapped

import blockmap

LOOPS = []


def loop(function):
    LOOPS.append(function)
    return function


def adam(wrap, model):
    return wrap(optim.Adam(model.parameters(), lr=0.01), model)


@loop
def groups(wrap):
    model = Net()
    each = [
        {"params": model.table.parameters(), "lr": 0.1, "weight_decay": 0},
        {"params": model.hidden.parameters(), "betas": (0.5, 0.9)},
        {"params": model.out.parameters(), "amsgrad": True},
    ]
    return train(model, wrap(optim.AdamW(each, lr=0.01, weight_decay=0.3), model))


@loop
def a_scheduler_of_rate_and_betas(wrap):
    model = Net()
    optimizer = adam(wrap, model)
    scheduler = lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps=STEPS + 1)
    return train(model, optimizer, after_step=scheduler.step)


@loop
def a_scheduler_made_before_wrapping(wrap):
    model = Net()
    inner = optim.SGD(model.parameters(), lr=0.2, momentum=0.9)
    scheduler = lr_scheduler.StepLR(inner, 2, 0.5)
    return train(model, wrap(inner, model), after_step=scheduler.step)


@loop
def a_gan_whose_graph_outlives_the_other_step(wrap):
    maker = nn.Sequential(nn.Linear(2, 4), nn.Tanh(), nn.Linear(4, 3))
    judge = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1))
    model = nn.ModuleList([maker, judge])
    of_maker, of_judge = (optim.Adam(each.parameters(), 0.01) for each in model)
    wrap([of_maker, of_judge], model)
    for _ in range(STEPS):
        judge.zero_grad()
        fake = maker(torch.randn(8, 2))
        (judge(fake.detach()) - judge(torch.rand(8, 3))).sigmoid().mean().backward()
        of_judge.step()
        maker.zero_grad()
        (-judge(fake)).sigmoid().mean().backward()
        of_maker.step()
    return values_of(model)


@loop
def the_inner_optimizer_is_kept(wrap):
    model = Net()
    inner = optim.Adam(model.parameters(), lr=0.01)
    wrap(inner, model)
    return train(model, inner)


@loop
def steps_before_wrapping(wrap):
    model = Net()
    inner = optim.Adam(model.parameters(), lr=0.01)
    train(model, inner, range(3))
    return train(model, wrap(inner, model), range(3, 6))


@loop
def accumulation_of_changing_length(wrap):
    model = Net(sparse=True)
    optimizer = wrap(optim.Adagrad(model.parameters(), lr=0.05), model)
    for step, passes in enumerate((2, 2, 3, 1, 2)):
        for part in range(passes):
            (loss_of(model, *batch(10 * step + part)) / passes).backward()
        optimizer.step()
        optimizer.zero_grad(set_to_none=step % 2 == 0)
    return values_of(model)


@loop
def no_zero_grad(wrap):
    model = Net()
    optimizer = adam(wrap, model)
    for step in range(STEPS):
        loss_of(model, *batch(step)).backward()
        optimizer.step()
    return values_of(model)


@loop
def a_closure(wrap):
    model = Net()
    optimizer = adam(wrap, model)

    def closure():
        model.zero_grad()
        loss = loss_of(model, *batch(0))
        loss.backward()
        return loss

    return {str(step): optimizer.step(closure).detach().numpy() for step in range(STEPS)}


@loop
def pytorchs_own_clipping(wrap):
    model = Net()
    optimizer = wrap(optim.SGD(model.parameters(), lr=1), model)
    for step in range(STEPS):
        optimizer.zero_grad()
        loss_of(model, *batch(step)).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
    return values_of(model)


class Odd(Net):
    """Has tied, frozen and unused parameters, and one that is used in every other step."""

    def __init__(self):
        super().__init__()
        self.tied = nn.Linear(8, 300, bias=False)
        self.tied.weight = self.table.weight
        self.unused = nn.Linear(3, 3)
        self.scale = nn.Parameter(torch.tensor(1.5))
        self.empty = nn.Parameter(torch.empty(0))
        self.hidden.bias.requires_grad_(False)
        self.calls = 0

    def forward(self, ids):
        self.calls += 1
        result = super().forward(ids) + self.tied(self.table(ids[:, 0])).mean(1)
        return result * self.scale if self.calls % 2 == 0 else result


@loop
def tied_frozen_and_unused_parameters(wrap):
    model = Odd()
    return train(model, wrap(optim.AdamW(model.parameters(), lr=0.01, weight_decay=0.5), model))


@loop
def unused_parameters_with_zeroed_gradients(wrap):
    model = Odd()
    optimizer = wrap(optim.SGD(model.parameters(), lr=0.05, momentum=0.9, dampening=0.5), model)
    for step in range(STEPS):
        optimizer.zero_grad(set_to_none=False)
        loss_of(model, *batch(step)).backward()
        optimizer.step()
    return values_of(model)


@loop
def thawing(wrap):
    model = Net()
    model.hidden.requires_grad_(False)
    optimizer = adam(wrap, model)
    train(model, optimizer, range(3))
    model.hidden.requires_grad_(True)
    model.out.requires_grad_(False)
    return train(model, optimizer, range(3, 6))


@loop
def a_part_of_the_model_is_optimized(wrap):
    model = Net()
    return train(model, wrap(optim.Adam(model.out.parameters(), lr=0.01), model))


@loop
def two_optimizers_take_turns(wrap):
    model = Net()
    first = optim.Adam(model.hidden.parameters(), lr=0.01)
    second = optim.RMSprop(model.out.parameters(), lr=0.01)
    wrap([first, second], model)
    for step in range(STEPS):
        train(model, second if step % 3 == 0 else first, [step])
    return values_of(model)


@loop
def parameters_are_edited_between_steps(wrap):
    model = Net()

    def edit():
        model.hidden.weight.data.clamp_(-0.2, 0.2)
        model.hidden.bias.detach().numpy()[0] = 0.5
        model.out.weight.data = model.out.weight.data * 0.9

    return train(model, adam(wrap, model), after_step=edit)


@loop
def an_average_is_swapped_in_for_a_metric(wrap):
    model = Net()
    average = [p.detach().clone() for p in model.parameters()]

    def evaluate():
        kept = [p.data for p in model.parameters()]
        for p, values in zip(model.parameters(), average, strict=True):
            p.data = values
        blockmap.all_reduce(loss_of(model, *batch(0)))
        for p, values in zip(model.parameters(), kept, strict=True):
            p.data = values

    return train(model, adam(wrap, model), after_step=evaluate)


@loop
def gradients_are_kept_across_zero_grad(wrap):
    model = Net()
    optimizer = adam(wrap, model)
    for step in range(STEPS):
        kept = []
        for task in range(2):
            optimizer.zero_grad()
            loss_of(model, *batch(2 * step + task)).backward()
            kept.append([p.grad if step % 2 else p.grad.detach() for p in model.parameters()])
        combined = [first - second / 2 for first, second in zip(*kept, strict=True)]
        del kept
        for p, gradient in zip(model.parameters(), combined, strict=True):
            p.grad = gradient
        optimizer.step()
    return values_of(model)


@loop
def state_is_cleared_and_the_optimizer_is_wrapped_again(wrap):
    model = Net()
    inner = optim.Adam(model.parameters(), lr=0.01)
    optimizer = wrap(inner, model)
    train(model, optimizer, range(2))
    optimizer.state.clear()
    train(model, optimizer, range(2, 4))
    return train(model, wrap(inner, model), range(4, 6))


@loop
def the_best_values_are_loaded_in_inference_mode(wrap):
    model = Net()
    optimizer, best = adam(wrap, model), copy.deepcopy(model.state_dict())
    train(model, optimizer)
    with torch.inference_mode():
        model.load_state_dict(best)
        optimizer.load_state_dict(optimizer.state_dict())
    return train(model, optimizer)


@loop
def a_moving_average_in_a_copy(wrap):
    model = Net()
    optimizer = adam(wrap, model)
    average = optim.swa_utils.AveragedModel(copy.deepcopy(model))
    train(model, optimizer, after_step=lambda: average.update_parameters(model))
    return values_of(average)


@loop
def convolutions_in_another_layout_and_batch_norm(wrap):
    model = nn.Sequential(
        nn.Conv2d(3, 4, 3, bias=False), nn.BatchNorm2d(4), nn.Flatten(), nn.Linear(16, 1)
    ).to(memory_format=torch.channels_last)
    optimizer = wrap(optim.SGD(model.parameters(), lr=0.01, momentum=0.9), model)
    return train(model, optimizer, batches=lambda _: (torch.randn(5, 3, 4, 4), torch.randn(5, 1)))


@loop
def an_lstm_under_a_transformer(wrap):
    class Model(Net):
        def __init__(self):
            super().__init__()
            self.lstm = nn.LSTM(8, 8, batch_first=True)
            self.encoder = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)

        def forward(self, ids):
            return self.encoder(self.lstm(self.table(ids))[0])[:, -1, 0]

    model = Model()
    return train(model, wrap(optim.SGD(model.parameters(), lr=0.05), model))


def autocast_and_a_scaler(wrap):
    model = Net()
    optimizer = optim.SGD(model.parameters(), lr=0.125, fused=True)
    wrap(optimizer, model)
    scaler = torch.amp.GradScaler("cpu")
    for step in range(3):
        optimizer.zero_grad()
        with torch.autocast("cpu"):
            loss = loss_of(model, *batch(step))
        scaler.scale(loss * (float("inf") if step == 1 else 1)).backward()
        scaler.step(optimizer)
        scaler.update()
    return values_of(model)


@pytest.fixture
def float64():
    """In float32, Adam makes much of the rounding of a gradient that is as small as its epsilon."""
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize("function", LOOPS)
def test_equals_one_process(function):
    blockmap.configure(pservers=3, min_block_size=16)
    assert_close(seeded(function, wrapped), seeded(function, plain))


def test_autocast_with_a_scaler_equals_one_process():
    assert_close(seeded(autocast_and_a_scaler, wrapped), seeded(autocast_and_a_scaler, plain))


@pytest.mark.parametrize("mode", ["sync", "async"])
@pytest.mark.parametrize("sparse", [False, True])
def test_max_grad_norm_is_pytorchs_clipping(mode, sparse):
    model = seeded(Net)
    optimizer = optim.SGD(model.parameters(), lr=1)
    norms = []
    optimizer.register_step_pre_hook(
        lambda *_: norms.append(nn.utils.clip_grad_norm_(model.parameters(), 0.8))
    )
    want = train(model, optimizer)
    assert min(norms) < 0.8 < max(norms)

    blockmap.configure(pservers=3, min_block_size=16, mode=mode)
    model = seeded(Net, sparse=sparse)
    optimizer = wrapped(optim.SGD(model.parameters(), lr=1), model, max_grad_norm=0.8)
    assert_close(train(model, optimizer), want)


def test_step_hooks_run():
    model, calls = Net(), []
    inner = optim.SGD(model.parameters(), lr=0.1)
    inner.register_step_pre_hook(lambda *_: calls.append("inner"))
    optimizer = wrapped(inner, model)
    optimizer.register_step_post_hook(lambda *_: calls.append("outer"))
    train(model, optimizer, [0])
    assert calls == ["inner", "outer"]


def test_a_graph_from_before_a_step_is_refused():
    model = Net()
    optimizer = adam(wrapped, model)
    loss = loss_of(model, *batch(0))
    loss.backward(retain_graph=True)
    optimizer.step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_parameters_that_share_memory_are_refused():
    model = nn.Sequential(nn.Linear(2, 3), nn.Linear(3, 2))
    model[1].weight.data = model[0].weight.data.t()
    with pytest.raises(blockmap.BadInput, match=r"'1\.weight' shares its memory with '0\.weight'"):
        adam(wrapped, model)


def test_the_model_outlives_the_job():
    model = seeded(Net)
    optimizer = adam(wrapped, model)
    last = train(model, optimizer)
    optimizer.close()
    assert_close(values_of(model), last)
    with pytest.raises(blockmap.BadInput, match="the job is over"):
        optimizer.step()
    assert_close(train(model, adam(wrapped, model), []), last)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: nn.Linear(2, 2, dtype=torch.complex64), "'weight' is complex64"),
        (lambda: nn.Linear(2, 2, device="meta"), "'weight' has no values yet"),
        (lambda: nn.LazyLinear(2), "'weight' has no values yet"),
    ],
)
def test_a_model_that_pservers_cannot_hold_is_refused(make, message):
    with pytest.raises(blockmap.BadInput, match=message):
        adam(wrapped, make())


def test_an_optimizer_of_another_model_is_refused():
    with pytest.raises(blockmap.BadInput, match="a parameter that the model lacks"):
        wrapped(optim.Adam(Net().parameters()), Net())
