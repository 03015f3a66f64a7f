"""What scripts do on a GPU and seldom elsewhere, against plain PyTorch on the same device.

Each habit is a function that trains, and returns its model. Most run on the CPU too.
"""

import copy
import io

import numpy as np
import pytest
import torch
import torch.distributed as dist
from jobs import assert_close, assert_same_bits
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader
from torch_cases import needs_gpu

import blockmap

ROWS, WIDTH, BATCH, STEPS = 40, 8, 12, 5


class Model(nn.Module):
    def __init__(self, body=None):
        super().__init__()
        self.table = nn.Embedding(ROWS, WIDTH)
        self.body = body() if body else nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh())
        self.head = nn.Linear(WIDTH, 1)

    def forward(self, ids):
        return self.head(self.body(self.table(ids)).mean(1)).squeeze(1)


class Run:
    """One trainer of a job, or a plain process that takes the whole batch."""

    def __init__(self, device, is_plain):
        self.device, self.is_plain = device, is_plain
        self.part = slice(None) if is_plain else slice(blockmap.rank(), None, blockmap.trainers())
        # Its rounding depends on the size of a batch.
        torch.backends.cudnn.allow_tf32 = False

    def model(self, body=None, dtype=None):
        torch.manual_seed(0)
        model = Model(body).to(self.device, dtype)
        if not self.is_plain:
            model.table.sparse = True
            blockmap.torch.convert_embeddings(model)
        return model

    def optimizer(self, model, kind=torch.optim.SGD, **options):
        inner = kind(model.parameters(), **{"lr": 0.05} | options)
        return inner if self.is_plain else blockmap.torch.DistributedOptimizer(inner, model)

    def batch_on_host(self, step):
        generator = torch.Generator().manual_seed(step)
        ids = torch.randint(ROWS, (BATCH, 4), generator=generator)
        return ids[self.part], torch.randn(BATCH, generator=generator)[self.part]

    def loss(self, model, step):
        ids, target = (each.to(self.device) for each in self.batch_on_host(step))
        return (model(ids).float() - target).square().mean()

    def train(self, model, optimizer, steps=range(STEPS), before_step=lambda: None):
        for step in steps:
            optimizer.zero_grad()
            self.loss(model, step).backward()
            before_step()
            optimizer.step()
        return model


def fused_adam(run):
    model = run.model()
    return run.train(model, run.optimizer(model, torch.optim.AdamW, fused=True, eps=1e-4))


def capturable_adam_with_a_rate_on_the_device(run):
    model, rate = run.model(), torch.tensor(0.05, device=run.device)
    optimizer = run.optimizer(model, torch.optim.Adam, lr=rate, capturable=True, eps=1e-4)
    return run.train(model, optimizer, before_step=lambda: rate.mul_(0.9))


def optimizer_on_the_trainers(run):
    model = run.model()
    return run.train(model, run.optimizer(model, torch.optim.RAdam, eps=1e-4))


def _scaled(run, clips, **options):
    model, scaler = run.model(), torch.amp.GradScaler(run.device, 256.0, growth_interval=2)
    optimizer = run.optimizer(model, torch.optim.Adam, eps=1e-2, **options)
    for step in range(STEPS):
        optimizer.zero_grad()
        with torch.autocast(run.device, torch.float16):
            loss = run.loss(model, step)
        scaler.scale(loss * (1e9 if step == 2 else 1)).backward()
        if clips:
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 0.2)
        scaler.step(optimizer)
        scaler.update()
    model.register_buffer("scale", torch.tensor(scaler.get_scale()))
    return model


def float16_autocast_with_an_overflow(run):
    return _scaled(run, clips=True)


def float16_autocast_with_fused_adam(run):
    return _scaled(run, clips=False, fused=True)


def bfloat16_weights(run):
    model = run.model(dtype=torch.bfloat16)
    return run.train(model, run.optimizer(model))


class Recurrent(nn.Module):
    """cuDNN keeps all the weights of one in a single buffer, and warns if they leave it."""

    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(WIDTH, WIDTH, 2, batch_first=True)
        self.flattens = False

    def forward(self, rows):
        if self.flattens:
            self.lstm.flatten_parameters()
        return self.lstm(rows)[0]


def lstm(run):
    model = run.model(Recurrent)
    return run.train(model, run.optimizer(model, momentum=0.9))


def lstm_that_is_flattened_in_every_pass(run):
    model = run.model(Recurrent)
    model.body.flattens = True
    clip = lambda: nn.utils.clip_grad_norm_(model.parameters(), 0.1)  # noqa: E731
    return run.train(model, run.optimizer(model, momentum=0.9), before_step=clip)


def channels_last(run):
    model = run.model(
        lambda: nn.Sequential(nn.Unflatten(2, (2, 4)), nn.Conv2d(4, 4, 3, 1, 1), nn.Flatten(2))
    )
    model.body.to(memory_format=torch.channels_last)
    return run.train(model, run.optimizer(model, momentum=0.9))


def recomputed_activations(run):
    """The lookup is then repeated by autograd, which has a thread for each GPU."""
    model = run.model()
    optimizer = run.optimizer(model)
    run.train(lambda ids: checkpoint(model, ids, use_reentrant=False), optimizer)
    one = torch.ones((), device=run.device, requires_grad=True)
    run.train(lambda ids: checkpoint(lambda x: x * model(ids), one, use_reentrant=True), optimizer)
    return model


def hooks_that_read_gradients(run):
    model = run.model()
    model.table.weight.register_hook(lambda gradient: gradient * torch.tensor(2.0).to(run.device))
    model.head.weight.register_hook(lambda gradient: gradient * 0.5)
    return run.train(model, run.optimizer(model))


def gradients_are_where_their_weights_are(run):
    model = run.model()

    def decay():
        norms = torch.stack([each.grad.norm() for each in model.parameters()])
        for each in model.parameters():
            assert each.grad.device == each.device
            each.grad.div_(1 + norms.norm())
        model.table.weight.grad.add_(model.table.weight.detach(), alpha=0.1)

    return run.train(model, run.optimizer(model), before_step=decay)


def penalty_on_the_whole_table(run):
    model = run.model()
    optimizer = run.optimizer(model)
    for step in range(STEPS):
        optimizer.zero_grad()
        penalty = (model.table.weight @ model.head.weight.T).square().mean()
        (run.loss(model, step) + penalty).backward()
        optimizer.step()
    return model


def initialised_on_the_device(run):
    model = run.model()
    with torch.no_grad():
        model.table.weight.mul_(model.head.weight)
        model.table.weight[3] = model.head.weight[0]
        model.state_dict()["table.weight"][4].sub_(model.head.bias)
    return run.train(model, run.optimizer(model, torch.optim.Adagrad, eps=1e-4))


def moving_average(run):
    model = run.model()
    optimizer = run.optimizer(model)
    average = copy.deepcopy(model)
    for step in range(STEPS):
        run.train(model, optimizer, [step])
        with torch.no_grad():
            for kept, now in zip(*(m.state_dict().values() for m in (average, model)), strict=True):
                kept.lerp_(now, 0.5)
    return average


def saved_and_loaded(run):
    model = run.model()
    optimizer, file = run.optimizer(model, torch.optim.Adam, eps=1e-4), io.BytesIO()
    run.train(model, optimizer)
    assert all(optimizer.state[p]["exp_avg"].device == p.device for p in model.parameters())
    torch.save([model.state_dict(), optimizer.state_dict()], file)
    run.train(model, optimizer)
    file.seek(0)
    weights, state = torch.load(file, map_location=run.device)
    model.load_state_dict(weights)
    optimizer.load_state_dict(state)
    return run.train(model, optimizer)


def evaluated_on_the_host(run):
    model = run.model()
    optimizer = run.optimizer(model, momentum=0.9)
    run.train(model, optimizer)
    with torch.no_grad():
        scores = model.cpu()(torch.arange(8).view(2, 4))
    model.register_buffer("scores", scores)
    return run.train(model.to(run.device), optimizer)


def pinned_loader_with_workers(run):
    model = run.model()
    optimizer = run.optimizer(model)
    data = [run.batch_on_host(step) for step in range(STEPS)]
    loader = DataLoader(data, None, num_workers=2, pin_memory=run.device == "cuda")
    for batch in loader if run.is_plain else blockmap.torch.prefetch(loader):
        ids, target = (each.to(run.device, non_blocking=True) for each in batch)
        optimizer.zero_grad()
        (model(ids) - target).square().mean().backward()
        optimizer.step()
    return model


def _keep_busy():
    torch.cuda._sleep(50_000_000)


def stream_of_its_own(run):
    """The GPU is always far behind the script, so a copy that waits for too little is wrong."""
    model = run.model()
    model.head.weight.register_hook(lambda _: _keep_busy())
    model.body.register_full_backward_hook(lambda *_: _keep_busy())
    optimizer, stream = run.optimizer(model, momentum=0.9), torch.cuda.Stream()
    run.train(model, optimizer, before_step=_keep_busy)
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        run.train(model, optimizer, before_step=_keep_busy)
    torch.cuda.current_stream().wait_stream(stream)
    return run.train(model, optimizer)


def cuda_graph_of_the_dense_layers(run):
    model = run.model()
    optimizer = run.optimizer(model)
    rows = torch.randn(len(run.batch_on_host(0)[0]), 4, WIDTH, device="cuda", requires_grad=True)
    model.body = torch.cuda.make_graphed_callables(model.body, (rows,))
    return run.train(model, optimizer)


def compiled(run):
    model = run.model()
    run.train(torch.compile(model), run.optimizer(model))
    return model


def compiled_into_cuda_graphs(run):
    model = run.model()
    run.train(torch.compile(model, mode="reduce-overhead"), run.optimizer(model))
    return model


def data_parallel(run):
    model = run.model()
    run.train(nn.DataParallel(model), run.optimizer(model))
    return model


def distributed_data_parallel(run):
    """NCCL refuses two processes on one GPU."""
    model = run.model()
    if run.is_plain:
        return run.train(model, run.optimizer(model))
    if blockmap.trainers() == 1:
        dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    else:
        dist.init_process_group("gloo")
    try:
        run.train(DistributedDataParallel(model, device_ids=[0]), run.optimizer(model))
    finally:
        dist.destroy_process_group()
    return model


ANYWHERE = [
    optimizer_on_the_trainers,
    bfloat16_weights,
    lstm,
    lstm_that_is_flattened_in_every_pass,
    channels_last,
    recomputed_activations,
    hooks_that_read_gradients,
    gradients_are_where_their_weights_are,
    penalty_on_the_whole_table,
    initialised_on_the_device,
    moving_average,
    saved_and_loaded,
    evaluated_on_the_host,
    pinned_loader_with_workers,
]
ONLY_ON_A_GPU = [
    fused_adam,
    capturable_adam_with_a_rate_on_the_device,
    float16_autocast_with_an_overflow,
    float16_autocast_with_fused_adam,
    stream_of_its_own,
    cuda_graph_of_the_dense_layers,
    compiled,
    compiled_into_cuda_graphs,
    data_parallel,
    distributed_data_parallel,
]
# The weights move by about 0.1, and these round each trainer's share differently.
TOLERANCES = {"bfloat16": 2e-2, "float16": 2e-3}


def result_of(name, device, is_plain):
    model = globals()[name](Run(device, is_plain))
    return {key: each.float().cpu().numpy().copy() for key, each in model.state_dict().items()}


def assert_is_plain(got, name, device):
    want, tolerance = result_of(name, device, True), TOLERANCES.get(name.partition("_")[0])
    if tolerance is None:
        return assert_close(got, want)
    assert got.keys() == want.keys()
    for key, each in want.items():
        np.testing.assert_allclose(got[key], each, 0, tolerance, err_msg=key)
    return None


ON_A_GPU = [pytest.param(h.__name__, "cuda", marks=needs_gpu) for h in ANYWHERE + ONLY_ON_A_GPU]


@pytest.mark.filterwarnings("error:RNN module weights")
@pytest.mark.parametrize(("name", "device"), [*((h.__name__, "cpu") for h in ANYWHERE), *ON_A_GPU])
def test_one_trainer_equals_a_plain_run(name, device):
    assert_is_plain(result_of(name, device, False), name, device)


@pytest.mark.parametrize(("name", "device"), ON_A_GPU)
def test_two_trainers_equal_a_plain_run(name, device, launcher, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    first, second = launcher.results(result_of, name, device, False, pservers=2)
    assert_is_plain(first, name, device)
    assert_same_bits(second, first)


def starts_cuda(folder):
    blockmap.configure(checkpoints=folder)
    run = Run("cpu", is_plain=False)
    model = run.model()
    optimizer = run.optimizer(model)
    optimizer.resume()
    run.train(model, optimizer)
    optimizer.close()
    return torch.cuda.is_initialized()


@needs_gpu
def test_a_job_on_the_cpu_leaves_the_gpu_alone(launcher, tmp_path):
    assert launcher.results_under([({}, [])], starts_cuda, tmp_path / "saved") == [False]
