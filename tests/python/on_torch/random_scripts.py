"""Training scripts that a seed composes from the habits of real ones.

Each runs either in one plain process on the whole batch, or as a trainer on its share. The choices
are all made up front or from the step's number, so both make the same.
"""

import copy
import random
from dataclasses import dataclass

import torch
from torch import nn, optim
from torch.optim import lr_scheduler

import blockmap

ROWS, WIDTH, STEPS = 24, 4, 7


@dataclass(frozen=True)
class Job:
    """What the scripts of one job have in common."""

    loss_reduction: str
    max_grad_norm: float | None
    device: str = "cpu"
    is_plain: bool = False


class SignMomentum(optim.Optimizer):
    """A user's own, with the habits of older code."""

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})

    def step(self, closure=None):
        loss = closure() if closure else None
        for group in self.param_groups:
            for p in group["params"]:
                if p.grad is not None:
                    mean = self.state[p].setdefault("mean", torch.zeros_like(p.data))
                    mean.mul_(0.5).add_(p.grad.data)
                    p.data.add_(mean.tanh(), alpha=-group["lr"])
        return loss


class BoundedAdam(optim.Adam):
    @torch.no_grad()
    def step(self, closure=None):
        loss = super().step(closure)
        for group in self.param_groups:
            for p in group["params"]:
                p.clamp_(-1.5, 1.5)
        return loss


# An epsilon well above the rounding of a gradient, which Adam and its kin would blow up.
OPTIMIZERS = {
    "sgd": lambda p: optim.SGD(p, 0.03),
    "momentum": lambda p: optim.SGD(p, 0.02, momentum=0.8, dampening=0.2),
    "adam": lambda p: optim.Adam(p, 0.02, eps=1e-4),
    "adamw": lambda p: optim.AdamW(p, 0.02, eps=1e-4, weight_decay=0.1, amsgrad=True),
    "adagrad": lambda p: optim.Adagrad(p, 0.05, lr_decay=0.1, initial_accumulator_value=0.1),
    "rmsprop": lambda p: optim.RMSprop(p, 0.005, eps=1e-3, momentum=0.5),
    "nadam": lambda p: optim.NAdam(p, 0.02, eps=1e-4),
    "adadelta": lambda p: optim.Adadelta(p, 0.5, eps=1e-4),
    "subclass": lambda p: BoundedAdam(p, 0.02, eps=1e-4),
    "own": lambda p: SignMomentum(p, 0.02),
}
SCHEDULERS = {
    "step": lambda o: lr_scheduler.StepLR(o, 2, 0.7),
    "cosine": lambda o: lr_scheduler.CosineAnnealingLR(o, STEPS + 2),
}


def _gradients(model):
    return [p.grad for p in model.parameters() if p.grad is not None]


def _norm(model):
    return sum(float(g.pow(2).sum()) for g in _gradients(model)) ** 0.5


def _halve(model):
    for p in model.parameters():
        if p.grad is not None:
            p.grad = p.grad / 2


def _clamp_data(model):
    for gradient in _gradients(model):
        gradient.data.clamp_(-0.1, 0.1)


def _normalize_each(model):
    for gradient in _gradients(model):
        gradient.div_(gradient.norm() + 0.1)


LOOKS = {
    "clip_norm": lambda m: float(nn.utils.clip_grad_norm_(m.parameters(), 0.7)),
    "clip_max": lambda m: float(nn.utils.clip_grad_norm_(m.parameters(), 0.2, float("inf"))),
    "clip_foreach": lambda m: float(nn.utils.clip_grad_norm_(m.parameters(), 0.5, foreach=True)),
    "clip_value": lambda m: _gradients(m) and nn.utils.clip_grad_value_(m.parameters(), 0.1),
    "clamp_data": _clamp_data,
    "replace": _halve,
    "normalize": _normalize_each,
    "log_norm": _norm,
    "log_flat": lambda m: sum(g.detach().flatten().cpu().numpy().sum() for g in _gradients(m)),
    "check_nan": lambda m: float(any(torch.isnan(g).any() for g in _gradients(m))),
}


class Model(nn.Module):
    def __init__(self, dice, is_sparse):
        super().__init__()
        options = {"padding_idx": dice.choice([None, 3]), "sparse": is_sparse}
        self.is_bag = dice.random() < 0.4
        self.table = (nn.EmbeddingBag if self.is_bag else nn.Embedding)(ROWS, WIDTH, **options)
        self.body = nn.Sequential(
            nn.Linear(WIDTH, WIDTH), dice.choice([nn.Tanh(), nn.LayerNorm(WIDTH), nn.GELU()])
        )
        self.rare, self.head = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 1)
        if dice.random() < 0.2:
            self.rare.weight = self.body[0].weight

    def forward(self, ids):
        hidden = self.body(self.table(ids) if self.is_bag else self.table(ids).sum(1))
        # Only some trainers use it in a step, or none.
        if (is_rare := ids[:, :1] < 2).any():
            hidden = hidden + self.rare(hidden) * is_rare
        return self.head(hidden)[:, 0]


class Script:
    def __init__(self, seed, job):
        self.seed, self.job, dice = seed, job, random.Random(seed)

        def maybe(chance, choices=(True,)):
            return dice.choice(sorted(choices)) if dice.random() < chance else None

        self.habits = habits = {
            "table": dice.choice(["dense", "pservers", "pservers"]),
            "optimizer": dice.choice(sorted(OPTIMIZERS)),
            "table_optimizer": maybe(0.4, [*OPTIMIZERS, "sparse_adam", "sparse_adam"]),
            "scheduler": maybe(0.4, SCHEDULERS),
            "look": maybe(0.7, LOOKS),
            "looks_after_each_pass": maybe(0.3),
            "rank_0_logs": maybe(0.15),
            "passes": dice.choice([1, 1, 2, 3]),
            "scaler": maybe(0.25),
            "closure": maybe(0.15),
            "zero": dice.choice(["optimizer", "model", "in_place", "every_other"]),
            "unequal": maybe(0.25),
            "frozen": maybe(0.4, ["table", "body"]),
            "thaws_by": dice.choice(["requires_grad", "add_param_group"]),
            "option": maybe(0.2, ["eps", "weight_decay"]),
            "edit": maybe(0.3, ["clamp", "clear_state", "scale_state", "roll_back"]),
            "hook": maybe(0.15),
        }
        if habits["scaler"]:
            habits.update(closure=None, looks_after_each_pass=None)
        # The pservers clip a copy, so what is not cleared goes on as it was.
        if habits["scaler"] or job.max_grad_norm:
            habits["zero"] = habits["zero"].replace("every_other", "model")
        # A scaler refuses an optimizer that has no gradient at all.
        joins_late = habits["thaws_by"] == "add_param_group"
        if habits["frozen"] == "table" and (joins_late or habits["scaler"]):
            habits["table_optimizer"] = None
        if habits["table_optimizer"]:
            habits["closure"] = None
        if habits["closure"] and job.max_grad_norm:
            habits["closure"] = None
        if habits["table"] == "dense" and habits["table_optimizer"] == "sparse_adam":
            habits["table_optimizer"] = "adam"
        torch.manual_seed(seed)
        is_converted = habits["table"] == "pservers" and not job.is_plain
        self.model = model = Model(dice, is_converted).to(job.device, torch.float64)
        if habits["hook"]:
            model.table.weight.register_hook(lambda gradient: gradient * 0.5)
            model.head.weight.register_hook(lambda gradient: gradient * 2)
        if is_converted:
            blockmap.torch.convert_embeddings(model)
        self._make_optimizers()
        self.log = []

    def _make_optimizers(self):
        habits, model = self.habits, self.model
        self.late = []
        if habits["frozen"]:
            frozen = list(getattr(model, habits["frozen"]).requires_grad_(False).parameters())
            self.late = frozen if habits["thaws_by"] == "add_param_group" else []
        left_out = {*self.late, *([model.table.weight] if habits["table_optimizer"] else [])}
        rest = [p for p in model.parameters() if p not in left_out]
        self.optimizers = [OPTIMIZERS[habits["optimizer"]](rest)]
        if habits["table_optimizer"] == "sparse_adam":
            self.optimizers.append(optim.SparseAdam([model.table.weight], 0.02, eps=1e-4))
        elif habits["table_optimizer"]:
            self.optimizers.append(OPTIMIZERS[habits["table_optimizer"]]([model.table.weight]))
        # PyTorch's schedulers take no group that comes after them.
        make = None if self.late else SCHEDULERS.get(habits["scheduler"])
        self.scheduler = make and make(self.optimizers[0])

    def _share(self):
        if self.job.is_plain:
            return slice(None)
        return slice(blockmap.rank(), None, blockmap.trainers())

    def _batch(self, step, part):
        generator = torch.Generator().manual_seed(1000 * self.seed + 10 * step + part)
        count = 7 if self.habits["unequal"] else 6
        ids = torch.randint(ROWS, (count, 3), generator=generator)
        targets = torch.randn(count, generator=generator, dtype=torch.float64)
        if self.habits["scaler"] and step == 2:
            targets[1] = torch.inf
        return [each[self._share()].to(self.job.device) for each in (ids, targets)]

    def _look(self):
        if self.habits["look"]:
            self.log.append(LOOKS[self.habits["look"]](self.model) or 0.0)

    def _backward(self, step, scaler, wrapper):
        habits = self.habits
        if habits["zero"] == "model" or (habits["zero"] == "every_other" and step % 2):
            self.model.zero_grad()
        elif habits["zero"] != "every_other":
            for optimizer in self.optimizers:
                optimizer.zero_grad(habits["zero"] != "in_place")
        for part in range(habits["passes"]):
            ids, targets = self._batch(step, part)
            if habits["unequal"] and wrapper:
                wrapper.set_samples(len(ids))
            errors = (self.model(ids) - targets).square()
            loss = errors.mean() if self.job.loss_reduction == "mean" else errors.sum() / 6
            scaler.scale(loss).backward()
            if habits["looks_after_each_pass"] and part + 1 < habits["passes"]:
                self._look()
        for optimizer in self.optimizers:
            scaler.unscale_(optimizer)
        if not (habits["scaler"] and step == 2):
            self._look()
        if habits["rank_0_logs"] and not habits["look"] and blockmap.rank() == 0:
            _norm(self.model)

    def _step(self, optimizer, scaler, wrapper, step):
        if self.habits["unequal"] and wrapper:
            wrapper.set_samples(len(self._batch(step, 0)[0]))
        tensors = [p for group in optimizer.param_groups for p in group["params"]]
        if self.job.is_plain and self.job.max_grad_norm:
            nn.utils.clip_grad_norm_(tensors, self.job.max_grad_norm)
        dense = tensors[0].grad if self.job.is_plain else None
        is_made_sparse = dense is not None and isinstance(optimizer, optim.SparseAdam)
        if is_made_sparse:
            tensors[0].grad = dense.to_sparse(1)
        scaler.step(optimizer)
        if is_made_sparse:
            tensors[0].grad = dense

    def _between_steps(self, step):
        habits, model, first = self.habits, self.model, self.optimizers[0]
        if step == 1 and habits["frozen"]:
            model.requires_grad_(True)
            if self.late:
                first.add_param_group({"params": self.late, "lr": 0.01})
        if step == 2 and habits["option"] in first.param_groups[0]:
            first.param_groups[0][habits["option"]] = 0.01
        if step == 3:
            self.saved = copy.deepcopy([each.state_dict() for each in (model, *self.optimizers)])
        if step == 4 and habits["edit"]:
            self._edit(habits["edit"], first)

    def _edit(self, edit, optimizer):
        if edit == "clamp":
            self.model.head.weight.data.clamp_(-0.2, 0.2)
        elif edit == "clear_state" and not isinstance(optimizer, optim.Adagrad):
            optimizer.state.clear()
        elif edit == "scale_state":
            for name, value in optimizer.state[self.model.head.weight].items():
                if name != "step":
                    value.mul_(0.5)
        elif edit == "roll_back":
            for each, saved in zip((self.model, *self.optimizers), self.saved, strict=True):
                each.load_state_dict(saved)

    def run(self, wrapper=None):
        """Returns its weights, its optimizers' state and what it has logged."""
        scaler = torch.amp.GradScaler(self.job.device, 64.0, enabled=bool(self.habits["scaler"]))
        for step in range(STEPS):
            if self.habits["closure"]:
                self.optimizers[0].step(lambda step=step: self._backward(step, scaler, wrapper))
            else:
                self._backward(step, scaler, wrapper)
                for optimizer in self.optimizers:
                    self._step(optimizer, scaler, wrapper, step)
                scaler.update()
            if self.scheduler:
                self.scheduler.step()
            self._between_steps(step)
        result = dict(self.model.state_dict())
        for number, optimizer in enumerate(self.optimizers):
            for key, entry in optimizer.state_dict()["state"].items():
                result |= {f"{number}.{key}.{name}": value for name, value in entry.items()}
        result["log"] = [*self.log, scaler.get_scale()]
        kind = {"dtype": torch.float64, "device": "cpu"}
        arrays = {name: torch.as_tensor(each, **kind).numpy() for name, each in result.items()}
        # Whether a parameter without a gradient has state of zeros or none is of no account.
        return {name: each.copy() for name, each in arrays.items() if each.any()}
