"""Fine-tunes a small GPT-2 on a text file. Without the marked lines it is a plain Trainer script.

pip install transformers accelerate
torchrun --nproc-per-node 2 train.py book.txt
blockmap launch --pservers 2 --trainers 2 --no-checkpoints -- python train.py book.txt

If it is run again after a kill, it goes on from Trainer's last checkpoint.
"""

from __future__ import annotations

import argparse
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments
from transformers.trainer_utils import get_last_checkpoint

import blockmap  # blockmap


def read(text: Path, model: str, length: int) -> list[dict[str, torch.Tensor]]:
    tokenizer = AutoTokenizer.from_pretrained(model)
    tokens = torch.tensor(tokenizer(text.read_text(), verbose=False)["input_ids"])
    return [{"input_ids": ids, "labels": ids} for ids in tokens.unfold(0, length, length)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="on the hub, or a folder")
    parser.add_argument("--out", type=Path, default="gpt2-tuned")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--save_every", type=int, default=50)
    parser.add_argument("--length", type=int, default=64, help="of a sample, in tokens")
    parser.add_argument("--lr", type=float, default=5e-5)
    args = parser.parse_args()

    arguments = TrainingArguments(
        str(args.out),
        max_steps=args.steps,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        max_grad_norm=1.0,
        save_steps=args.save_every,
        save_total_limit=2,
        logging_steps=1,
        use_cpu=not torch.cuda.is_available(),
    )
    model = AutoModelForCausalLM.from_pretrained(args.model)
    # The tokens' table is tied to the output layer, so only the positions' leaves the trainers.
    model.transformer.wpe.sparse = True  # blockmap
    blockmap.torch.convert_embeddings(model)  # blockmap
    optimizer: torch.optim.Optimizer = torch.optim.AdamW(model.parameters(), args.lr)
    optimizer = blockmap.torch.DistributedOptimizer(optimizer, model)  # blockmap

    data = read(args.text, args.model, args.length)
    trainer = Trainer(model, arguments, train_dataset=data, optimizers=(optimizer, None))
    args.out.mkdir(parents=True, exist_ok=True)
    trainer.train(resume_from_checkpoint=get_last_checkpoint(args.out))
    trainer.save_model()


if __name__ == "__main__":
    main()
