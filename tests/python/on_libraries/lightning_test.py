"""Lightning's other entry points, before and after `fit`, on a model with tables."""

import os

import lightning
import numpy as np
import pytest
import torch
from jobs import assert_close
from lightning.pytorch.tuner import Tuner
from process_group import end_process_group
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import blockmap

TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
TWO_UNDER_TORCHRUN = [({}, [*TORCHRUN, "--nproc-per-node=2"])]


class Model(lightning.LightningModule):
    def __init__(self, is_wrapped):
        super().__init__()
        self.is_wrapped, self.lr = is_wrapped, 0.05
        self.table, self.head = nn.Embedding(20, 4, sparse=is_wrapped), nn.Linear(4, 1)
        if is_wrapped:
            blockmap.torch.convert_embeddings(self)

    def predict_step(self, batch):
        return self.head(self.table(batch[0])).squeeze(1)

    def training_step(self, batch):
        return nn.functional.mse_loss(self.predict_step(batch), batch[1])

    def validation_step(self, batch):
        self.log("loss", self.training_step(batch), sync_dist=True)

    test_step = validation_step

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), self.lr)
        if self.is_wrapped:
            return blockmap.torch.DistributedOptimizer(optimizer, self)
        return optimizer


def make_trainer(epochs, **options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    devices = blockmap.trainers()
    return lightning.Trainer(
        accelerator="cpu", devices=devices, max_epochs=epochs, **quiet, **options
    )


def make_loader():
    return DataLoader(TensorDataset(torch.arange(32) % 20, torch.arange(32.0).sin()), 4)


def use_every_entry_point(is_wrapped):
    torch.manual_seed(blockmap.rank())
    model, loader, seen = Model(is_wrapped), make_loader(), {}

    def evaluate(when, trainer, model, **options):
        seen[f"validate {when}"] = trainer.validate(model, loader, **options)[0]["loss"]
        seen[f"test {when}"] = trainer.test(model, loader, **options)[0]["loss"]
        seen[f"predict {when}"] = torch.cat(trainer.predict(model, loader, **options))

    first = make_trainer(2, gradient_clip_val=0.5)
    evaluate("at first", first, model)
    search = Tuner(first).lr_find(model, loader, min_lr=1e-3, max_lr=0.1, num_training=16)
    seen |= {"search": search.results["loss"], "rate": model.lr}
    first.fit(model, loader, loader)
    evaluate("after one fit", first, model)
    first.save_checkpoint("first.ckpt")

    make_trainer(1, enable_checkpointing=False).fit(model, loader)
    evaluate("after two fits", first, model)
    seen |= {name: each.clone() for name, each in model.state_dict().items()}

    other = Model(is_wrapped)
    evaluate("from a checkpoint", make_trainer(1), other, ckpt_path="first.ckpt")
    make_trainer(3, enable_checkpointing=False).fit(other, loader, ckpt_path="first.ckpt")
    evaluate("of another model", make_trainer(1), other)
    evaluate("after that of another model", first, model)
    end_process_group()
    return {name: np.array(each, "float32") for name, each in seen.items()}


def test_every_entry_point_gives_the_plain_result_alone():
    assert_close(use_every_entry_point(True), use_every_entry_point(False))


def test_every_entry_point_gives_the_plain_result_under_both_launchers(launcher):
    plain = launcher.results_under(TWO_UNDER_TORCHRUN, use_every_entry_point, False)
    for results in (
        launcher.results_under(TWO_UNDER_TORCHRUN, use_every_entry_point, True),
        launcher.results(use_every_entry_point, True, pservers=2),
    ):
        for got, want in zip(results, plain, strict=True):
            assert_close(got, want)


def test_a_hashed_table_is_tested_before_a_fit_and_from_its_checkpoint():
    def make():
        model = Model(is_wrapped=True)
        model.table = blockmap.torch.Embedding(None, 4, optimizer="adagrad", learning_rate=0.3)
        return model

    torch.manual_seed(0)
    model, loader, losses = make(), make_loader(), []
    for _ in range(2):
        trainer = make_trainer(5)
        losses.append(trainer.test(model, loader)[0]["loss"])
        trainer.fit(model, loader)
    trained = trainer.test(model, loader)[0]["loss"]
    assert losses[0] > losses[1] > trained
    path = trainer.checkpoint_callback.best_model_path
    assert make_trainer(1).test(make(), loader, ckpt_path=path)[0]["loss"] == trained


@pytest.mark.parametrize("rows", [20, None])
def test_a_table_that_no_trainer_can_hold_is_fitted_twice(rows, monkeypatch):
    def fit_twice():
        torch.manual_seed(0)
        model, loader = Model(is_wrapped=False), make_loader()
        model.table = blockmap.torch.Embedding(rows, 1024, initializer=("constant", 0.1))
        model.head = nn.Linear(1024, 1)
        adagrad = torch.optim.Adagrad(model.table.parameters(), 0.01)
        optimizer = blockmap.torch.DistributedOptimizer(adagrad, model)
        model.configure_optimizers = lambda: optimizer
        for _ in range(2):
            trainer = make_trainer(1, enable_checkpointing=False)
            trainer.fit(model, loader)
        return optimizer, torch.cat(trainer.predict(model, loader))

    want, sysconf = fit_twice()[1], os.sysconf
    pages = 2**16 // sysconf("SC_PAGE_SIZE")
    monkeypatch.setattr(os, "sysconf", lambda of: pages if of == "SC_PHYS_PAGES" else sysconf(of))
    optimizer, got = fit_twice()
    assert torch.equal(got, want)
    for use in (optimizer.state_dict, next(iter(optimizer.state.values()))["sum"].zero_):
        with pytest.raises(blockmap.BadInput, match="over a quarter of this machine's memory"):
            use()


def test_resuming_twice_is_refused_with_a_remedy_that_works():
    def fit(epochs, is_wrapped=True, ckpt_path=None):
        torch.manual_seed(0)
        model, trainer = Model(is_wrapped), make_trainer(epochs, enable_checkpointing=False)
        trainer.fit(model, make_loader(), ckpt_path=ckpt_path)
        trainer.save_checkpoint(f"{epochs}.ckpt")
        values = {name: each.numpy().copy() for name, each in model.state_dict().items()}
        if is_wrapped:
            trainer.optimizers[0].close()
        return values

    blockmap.configure(checkpoints="saved")
    fit(1)
    with pytest.raises(blockmap.BadInput, match=r"Lightning .* configure\(checkpoints=False\)"):
        fit(2, ckpt_path="1.ckpt")
    blockmap.configure(checkpoints=False)
    assert_close(fit(2, ckpt_path="1.ckpt"), fit(2, is_wrapped=False))
