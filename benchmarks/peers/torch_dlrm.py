"""One trainer of a DLRM-style model, on blockmap or on TorchRec. Trainer 0 prints its figures.

The 26 tables have 16 floats a row and 8M rows in all. Each has a feature of one id, and two of them
also a bag of 20. Everything trains with Adagrad, from the same weights and on the same batches.
"""

from __future__ import annotations

import argparse
import itertools
import json
import os
import statistics
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

# Criteo's Kaggle data has these counts, except that the largest are cut down.
TABLE_ROWS = (
    *(1460, 583, 2_000_000, 800_000, 305, 24, 12_517, 633, 4, 93_145, 5683, 1_800_000, 3194),
    *(27, 14_992, 1_300_000, 10, 5652, 2173, 4, 1_500_000, 18, 15, 286_181, 105, 142_572),
)
WITH_BAGS, BAG, WIDTH, DENSE, BATCH = (2, 23), 20, 16, 13, 2048
RATE, EPSILON, ZIPF, WARMUP_STEPS = 0.01, 1e-4, 1.1, 10


@dataclass
class Workload:
    rows: list[int]
    features: list[tuple[int, int]]
    """Each one's table and its ids a sample, in the order of the tables."""

    @classmethod
    def of(cls, args: argparse.Namespace) -> Workload:
        rows = [max(int(each * args.rows), 4) for each in TABLE_ROWS] * args.tables
        bags = [table for table in range(len(rows)) if table % len(TABLE_ROWS) in WITH_BAGS]
        sizes = [(table, 1) for table in range(len(rows))] + [(table, BAG) for table in bags]
        return cls(rows, [(table, size * args.ids) for table, size in sorted(sizes)])

    def first_rows(self, table: int) -> Any:
        generator = torch.Generator().manual_seed(table)
        return torch.empty(self.rows[table], WIDTH).uniform_(-0.05, 0.05, generator=generator)

    def draw(self, seed: int) -> tuple[Any, list[Any], Any]:
        """The popular ids are scattered over their tables, and a label depends on all features."""
        generator = torch.Generator().manual_seed(seed)
        dense = torch.randn(BATCH, DENSE, generator=generator)
        score, ids = 0.3 * dense[:, ::2].sum(1) - 1, []
        for table, size in self.features:
            count, power = self.rows[table], 1 - ZIPF
            shares = torch.rand(BATCH, size, dtype=torch.float64, generator=generator)
            popularity = (1 + shares * ((count + 1) ** power - 1)).pow(1 / power).long()
            ids.append(popularity * 1_000_003 % count)
            score += 0.4 * (popularity + table).cos().mean(1)
        return dense, ids, torch.bernoulli(score.sigmoid(), generator=generator)


@dataclass
class Batch:
    dense: Any
    ids: Any
    labels: Any

    def to(self, *_: Any, **__: Any) -> Batch:
        """TorchRec's pipeline asks for this and the next."""
        return self

    def record_stream(self, _: Any) -> None:
        pass


class Model(nn.Module):  # type: ignore[misc]
    def __init__(self, workload: Workload, tables: Any, look_up: Callable[..., Any]) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.tables, self._look_up = tables, look_up
        self.bottom = self._layers(DENSE, 64, WIDTH)
        self.top = self._layers((len(workload.features) + 1) * WIDTH, 256, 64, 1)[:-1]

    @staticmethod
    def _layers(*sizes: int) -> Any:
        pairs = itertools.pairwise(sizes)
        return nn.Sequential(*(each for pair in pairs for each in (nn.Linear(*pair), nn.ReLU())))

    def forward(self, batch: Batch) -> tuple[Any, Any]:
        wait = self._look_up(self.tables, batch.ids)
        logits = self.top(torch.cat([self.bottom(batch.dense), *wait()], 1))[:, 0]
        loss = nn.functional.binary_cross_entropy_with_logits(logits, batch.labels)
        return loss, loss.detach()


def adagrad(parameters: Iterable[Any]) -> Any:
    return torch.optim.Adagrad(parameters, RATE, eps=EPSILON)


def plain_loop(model: Any, optimizer: Any, batches: Iterable[Batch]) -> Iterator[Any]:
    for batch in batches:
        optimizer.zero_grad()
        loss, shown = model(batch)
        loss.backward()
        optimizer.step()
        yield shown


def on_blockmap(
    args: argparse.Namespace, workload: Workload, batches: list[Batch]
) -> Iterator[Any]:
    import blockmap

    blockmap.configure(transit_dtype=args.transit_dtype)
    own: dict[str, Any] = {"optimizer": "adagrad", "learning_rate": RATE, "epsilon": EPSILON}
    bags = {}
    for table, rows in enumerate(workload.rows):
        bag = blockmap.torch.EmbeddingBag(None if args.hashed else rows, WIDTH, mode="sum", **own)
        keys = {"weight@keys": torch.arange(rows)} if args.hashed else {}
        bag.load_state_dict({"weight": workload.first_rows(table), **keys})
        bags[f"t{table}"] = bag
    features = {f"f{n}": f"t{table}" for n, (table, _) in enumerate(workload.features)}
    for batch in batches:
        batch.ids = dict(zip(features, batch.ids, strict=True))

    def all_at_once(tables: Any, ids: Any) -> Callable[[], list[Any]]:
        pending = tables.start(ids)
        return lambda: [pending.wait()]

    def one_by_one(tables: Any, ids: Any) -> Callable[[], list[Any]]:
        return lambda: [tables[table](ids[feature]) for feature, table in features.items()]

    if args.on == "collection":
        model = Model(workload, blockmap.torch.EmbeddingBagCollection(bags, features), all_at_once)
    else:
        model = Model(workload, nn.ModuleDict(bags), one_by_one)
    dense = adagrad([*model.bottom.parameters(), *model.top.parameters()])
    optimizer = blockmap.torch.DistributedOptimizer(dense, model)
    yield from plain_loop(
        model, optimizer, blockmap.torch.prefetch(batches) if args.prefetch else batches
    )
    optimizer.close()


def sharded(args: argparse.Namespace, workload: Workload, model: Model) -> Any:
    """Each table goes whole to one trainer, unless TorchRec's planner is free to choose."""
    from fbgemm_gpu.split_embedding_configs import EmbOptimType
    from torchrec import distributed
    from torchrec.distributed import embeddingbag, planner

    fused = {"optimizer": EmbOptimType.EXACT_ADAGRAD, "learning_rate": RATE, "eps": EPSILON}
    sharders = [embeddingbag.EmbeddingBagCollectionSharder(fused_params=fused)]
    limits = {
        f"t{table}": planner.ParameterConstraints(
            None if args.planner else ["table_wise"],
            pooling_factors=[float(size) for of, size in workload.features if of == table],
        )
        for table in range(len(workload.rows))
    }
    topology = planner.Topology(torch.distributed.get_world_size(), "cpu")
    chooser = planner.EmbeddingShardingPlanner(topology, BATCH, constraints=limits)
    plan = chooser.collective_plan(model, sharders, torch.distributed.group.WORLD)
    whole = distributed.DistributedModelParallel(model, None, torch.device("cpu"), plan, sharders)
    for name, held in whole.state_dict().items():
        if ".embedding_bags.t" not in name:
            continue
        rows = workload.first_rows(int(name.split(".")[-2][1:]))
        if not hasattr(held, "local_shards"):
            held.copy_(rows)
        for shard in getattr(held, "local_shards", list)():
            ranges = zip(shard.metadata.shard_offsets, shard.tensor.shape, strict=True)
            shard.tensor.detach().copy_(rows[tuple(slice(at, at + n) for at, n in ranges)])
    return whole


def on_torchrec(
    args: argparse.Namespace, workload: Workload, batches: list[Batch]
) -> Iterator[Any]:
    import torchrec
    from torchrec.distributed import train_pipeline
    from torchrec.optim import optimizers

    torch.distributed.init_process_group("gloo")
    names = [f"f{index}" for index in range(len(workload.features))]
    named = list(zip(names, workload.features, strict=True))
    configs = [
        torchrec.EmbeddingBagConfig(
            rows, WIDTH, f"t{table}", feature_names=[name for name, (of, _) in named if of == table]
        )
        for table, rows in enumerate(workload.rows)
    ]
    sizes = torch.tensor([size for _, size in workload.features], dtype=torch.int32)
    for batch in batches:
        values = torch.cat([each.reshape(-1) for each in batch.ids])
        lengths = sizes.repeat_interleave(BATCH)
        batch.ids = torchrec.KeyedJaggedTensor.from_lengths_sync(names, values, lengths)

    def look_up(tables: Any, ids: Any) -> Callable[[], list[Any]]:
        lazy = tables(ids)
        return lambda: [lazy.values()]

    model = Model(workload, torchrec.EmbeddingBagCollection(configs, device="meta"), look_up)
    whole = sharded(args, workload, model)
    with torch.no_grad():
        # Its plan reorders the features. Reordering the weights instead spares it a copy a step.
        order = [0, *(1 + names.index(key) for key in model.tables(batches[0].ids).keys())]  # noqa: SIM118
        weight = model.top[0].weight.unflatten(1, (-1, WIDTH))
        weight.copy_(weight[:, order])
    unfused = optimizers.in_backward_optimizer_filter(whole.named_parameters())
    optimizer = adagrad(each for _, each in unfused)
    if args.pipeline:
        torchrec.streamable.Pipelineable.register(Batch)
        pipeline = train_pipeline.TrainPipelineSparseDist(whole, optimizer, torch.device("cpu"))
        source = iter(batches)
        yield from (pipeline.progress(source) for _ in batches)
    else:
        yield from plain_loop(whole, optimizer, batches)
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()


def without_tables(
    _: argparse.Namespace, workload: Workload, batches: list[Batch]
) -> Iterator[Any]:
    pooled = torch.rand(BATCH, len(workload.features) * WIDTH) * 0.1
    model = Model(workload, None, lambda *_: lambda: [pooled.detach().requires_grad_()])
    return plain_loop(model, adagrad(model.parameters()), batches)


def main() -> None:
    sides = {
        "collection": on_blockmap,
        "bags": on_blockmap,
        "torchrec": on_torchrec,
        "dense": without_tables,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--on", choices=list(sides), required=True)
    parser.add_argument("--steps", type=int, default=50, help="timed steps")
    for name in ("hashed", "prefetch", "planner", "pipeline"):
        parser.add_argument(f"--{name}", action="store_true")
    parser.add_argument("--transit-dtype", choices=["bfloat16", "float16"])
    parser.add_argument("--tables", type=int, default=1, help="so many times as many")
    parser.add_argument("--ids", type=int, default=1, help="likewise")
    parser.add_argument("--rows", type=float, default=1, help="likewise")
    args = parser.parse_args()
    torch.set_num_threads(1)
    rank, workload = int(os.environ.get("RANK", "0")), Workload.of(args)
    steps = range(WARMUP_STEPS + args.steps)
    batches = [Batch(*workload.draw(1000 * step + rank)) for step in steps]
    marks = [(time.perf_counter(), float(loss)) for loss in sides[args.on](args, workload, batches)]
    seconds = [b[0] - a[0] for a, b in itertools.pairwise(marks[WARMUP_STEPS - 1 :])]
    figures = {"median_step_ms": 1e3 * statistics.median(seconds), "loss": marks[-1][1]}
    if rank == 0:
        print(json.dumps(figures))


if __name__ == "__main__":
    main()
