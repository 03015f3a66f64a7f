"""Without the marked lines it is a plain script, which resumes from accelerate's checkpoints."""

from pathlib import Path

import torch
from accelerate import Accelerator
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import blockmap  # blockmap

torch.manual_seed(0)
data = TensorDataset(torch.randint(50, (64, 3)), torch.randn(64, 1))
model = nn.Sequential(nn.EmbeddingBag(50, 4), nn.Dropout(0.2), nn.Linear(4, 1))
model[0].sparse = True  # blockmap
blockmap.torch.convert_embeddings(model)  # blockmap
optimizer = torch.optim.AdamW(model.parameters(), 0.05)
optimizer = blockmap.torch.DistributedOptimizer(optimizer, model)  # blockmap
scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.98)

accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
prepared, optimizer, loader, scheduler = accelerator.prepare(
    model, optimizer, DataLoader(data, 4), scheduler
)
done = len(list(Path().glob("epoch-*")))
if done:
    accelerator.load_state(f"epoch-{done - 1}")
for epoch in range(done, 3):
    for ids, target in loader:
        with accelerator.accumulate(prepared):
            accelerator.backward(nn.functional.mse_loss(prepared(ids), target))
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), 0.3)
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
    accelerator.save_state(f"epoch-{epoch}")
accelerator.save_model(model, "out")
