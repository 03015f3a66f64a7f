"""Without the marked lines it is a plain script, which trains torch-rechub's DeepFM under DDP.

That library has no clipping, accumulation or resuming, so a hook clips and blockmap resumes.
"""

import torch
import torch.distributed as dist
from safetensors.torch import save_file
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler
from torch_rechub.basic.features import DenseFeature, SparseFeature
from torch_rechub.basic.initializers import RandomNormal
from torch_rechub.models.ranking import DeepFM
from torch_rechub.trainers import CTRTrainer

import blockmap  # blockmap

dist.init_process_group("gloo")
torch.manual_seed(0)
sparse = [SparseFeature(name, 40, 4, initializer=RandomNormal(0, 0.3)) for name in ("user", "item")]
model = DeepFM([DenseFeature("price"), *sparse], sparse, {"dims": [8], "dropout": 0.2})
for table in model.embedding.embed_dict.values():  # blockmap
    table.sparse = True  # blockmap
blockmap.torch.convert_embeddings(model)  # blockmap
blockmap.configure(checkpoints="saved", checkpoint_every=5)  # blockmap


def make_optimizer(parameters, **options):
    optimizer = torch.optim.Adam(parameters, **options)
    optimizer = blockmap.torch.DistributedOptimizer(optimizer, model)  # blockmap
    optimizer.register_step_pre_hook(clip)
    return optimizer


def clip(*_):
    torch.nn.utils.clip_grad_norm_(model.parameters(), 0.3)


samples = zip(torch.randint(40, (128, 2)), torch.rand(128), torch.rand(128).round(), strict=True)
data = [({"user": ids[0], "item": ids[1], "price": price}, y) for ids, price, y in samples]
loader = DataLoader(data, 8, sampler=DistributedSampler(data))
trainer = CTRTrainer(
    DistributedDataParallel(model),
    make_optimizer,
    # With the usual epsilon, Adam makes full steps out of the rounding errors that are all the
    # gradient of a bias before a batch norm.
    {"lr": 0.01, "weight_decay": 1e-5, "eps": 1e-3},
    {"embedding_l1": 1e-3, "embedding_l2": 1e-2},
)
state = {"epoch": 0}
state = trainer.optimizer.resume(**state, loader=loader)  # blockmap
while state["epoch"] < 3:
    loader.sampler.set_epoch(state["epoch"])
    trainer.train_one_epoch(loader)
    state["epoch"] += 1
if dist.get_rank() == 0:
    save_file(model.state_dict(), "model.safetensors")
dist.barrier()
dist.destroy_process_group()
