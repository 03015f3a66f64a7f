"""Losses that are no plain mean or sum, in the format that this Paddle builds by default."""

import paddle
import paddle.nn.functional as F
import pytest
from jobs import Launcher, assert_close
from paddle import nn
from static_cases import ROWS, build, train_in_job, train_plainly

import blockmap


def mask_of(given):
    return (given.label != 0).astype("float32")


def ignored_labels(given, out, _):
    return F.cross_entropy(out, given.label, ignore_index=0)


def class_weights(given, out, _):
    return F.cross_entropy(
        out, given.label, weight=paddle.assign([0.5, 1.0, 2.0, 4.0]).astype("float32")
    )


def likelihood(given, out, _):
    return F.nll_loss(F.log_softmax(out), given.label.reshape([-1]), ignore_index=0)


def two_masks_and_a_penalty(given, out, weight):
    first, second = mask_of(given), (given.x > 0).astype("float32")
    squares = (out.square() * first).sum() / paddle.clip(first.sum(), min=1)
    return (
        squares + 0.3 * (out.abs() * second).sum() / (second.sum() + 1e-6) + weight.square().sum()
    )


def weights_that_add_up_to_one(given, out, _):
    weights = mask_of(given) + 0.1
    return (out.square() * (weights / weights.sum())).sum()


def a_ratio_of_means(given, out, _):
    return (out.square() * mask_of(given)).mean() / (mask_of(given).mean() + 0.01)


def a_mean_plus_a_sum(given, out, _):
    return F.cross_entropy(out, given.label) + 0.01 * out.square().sum()


def a_sum_plus_a_penalty(_, out, weight):
    return 0.01 * out.square().sum() + weight.abs().sum()


def a_sum_over_the_batch_size(given, out, _):
    return F.kl_div(F.log_softmax(out), F.softmax(given.x), "batchmean")


def stacked_whole_counts(given, out, _):
    counts = paddle.stack([(given.x > 0).sum(), (given.x > -9).sum()])
    return out.square().sum() / counts.sum().astype("float32")


def one_of_several_whole_counts(given, out, _):
    return out.square().sum() / ((given.x > -1).astype("int64").sum(0)[1] + 1).astype("float32")


def picked_and_divided_by_the_mask(given, out, _):
    return out.square()[given.x > 0].sum() / (given.x > 0).astype("float32").sum()


def a_mean_of_what_is_picked(given, out, _):
    return out.square()[given.x > 0].mean()


def picked_by_the_weights_beside_a_mean(given, out, weight):
    picked = paddle.masked_select(out, out > -0.5).square().mean()
    return 0.5 * picked + F.cross_entropy(out, given.label, ignore_index=0) + weight.abs().sum()


def the_same_picked_from_each_sample(given, out, _):
    mask = paddle.ones_like(given.x).cumsum(1) > 2
    return F.softmax(paddle.masked_select(out, mask).reshape([-1, 2])).square().mean()


LOSSES = [
    the_same_picked_from_each_sample,
    a_mean_of_what_is_picked,
    picked_by_the_weights_beside_a_mean,
    stacked_whole_counts,
    one_of_several_whole_counts,
    picked_and_divided_by_the_mask,
    ignored_labels,
    class_weights,
    likelihood,
    two_masks_and_a_penalty,
    weights_that_add_up_to_one,
    a_ratio_of_means,
    a_mean_plus_a_sum,
    a_sum_plus_a_penalty,
    a_sum_over_the_batch_size,
]


def program_of(loss_of):
    def make(given):
        layer, table = nn.Linear(4, 4), nn.Embedding(ROWS, 4, sparse=True)
        loss = loss_of(given, layer(given.x + table(given.ids).sum(1)), layer.weight)
        paddle.optimizer.SGD(0.1).minimize(loss)
        return loss

    return make


def train_all():
    return {each.__name__: train_in_job(program_of(each))[0] for each in LOSSES}


@pytest.fixture(scope="module")
def by_trainers(tmp_path_factory):
    return Launcher(tmp_path_factory.mktemp("jobs")).results(train_all, pservers=2)


@pytest.mark.parametrize("loss_of", LOSSES)
def test_trainers_with_unequal_batches_equal_one_process(by_trainers, loss_of):
    for state in (each[loss_of.__name__] for each in by_trainers):
        assert_close(state, train_plainly(program_of(loss_of), state))


def size_of(values):
    return paddle.shape(values)[0].astype("float32")


def with_an_advantage(given, out, _):
    advantage = given.x - given.x.mean()
    return (out - advantage).square().mean() - (F.log_softmax(out) * advantage).mean()


def plan_of(loss_of, **options):
    try:
        main, startup, _ = build(program_of(loss_of))
        return blockmap.transpile(main, startup, pservers=1, trainers=2, **options)
    finally:
        paddle.disable_static()


@pytest.mark.parametrize(
    ("loss_of", "op"),
    [
        (lambda _, out, __: paddle.matmul(out, out, transpose_y=True).tanh().mean(), "matmul"),
        (lambda _, out, __: (out - out.mean(0)).square().mean(), "elementwise_sub"),
        (lambda _, out, __: F.softmax(out, 0).square().mean(), "softmax"),
        (lambda _, out, __: (out.unsqueeze(0) - out.unsqueeze(1)).exp().mean(), "elementwise_sub"),
        (lambda _, out, weight: F.softmax(paddle.matmul(out, weight)).square().mean(), None),
        (lambda _, out, __: paddle.topk(out.sum(1), 2)[0].mean(), "top"),
        (lambda _, out, __: paddle.cumsum(out, 0).square().mean(), "cumsum"),
        (lambda _, out, __: paddle.cumsum(out, 1).square().mean(), None),
        (lambda _, out, __: (out / size_of(out)).tanh().mean(), "elementwise_div"),
        (lambda _, out, __: paddle.slice(out, [0, 1], [0, 0], [8, 1]).square().mean(), "slice"),
        (lambda _, out, __: out[:, 1:3].square().mean(), None),
        (with_an_advantage, "elementwise_sub"),
        (ignored_labels, None),
        (weights_that_add_up_to_one, None),
    ],
)
def test_the_map_names_the_op_in_which_samples_meet(loss_of, op):
    warnings = plan_of(loss_of).block_map.warnings
    assert [op in each.partition(";")[0] for each in warnings] == ([True] if op else [])


@pytest.mark.parametrize(
    "loss_of",
    [
        lambda _, out, __: out.square().mean().sqrt(),
        lambda _, out, __: out.square().sum() / out.abs().sum(),
        lambda given, out, _: out.square().sum() / given.x.max(),
        lambda given, out, _: (out / mask_of(given).sum()).square().sum(),
        lambda _, out, __: (F.softmax(out) / size_of(out) * F.log_softmax(out)).sum(),
        lambda _, out, __: (out.square() / paddle.shape(out).astype("float32")[0]).sum(),
        lambda given, out, _: out.square().sum() / given.x[given.x > 0].mean(),
    ],
)
def test_any_other_loss_needs_the_flag(loss_of):
    with pytest.raises(blockmap.BadInput, match="--loss-reduction"):
        plan_of(loss_of)
    assert plan_of(loss_of, loss_reduction="mean").block_map.variables
