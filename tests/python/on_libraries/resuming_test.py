"""Scripts of each library, killed and resumed, against their plain runs under DDP."""

import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
from jobs import assert_close
from safetensors.numpy import load_file
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

import blockmap
from blockmap._command import executable

HERE = Path(__file__).parent
EXAMPLES = HERE.parents[2] / "examples"
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
TORCHRUN += ["--local-addr=127.0.0.1", "--nproc-per-node=2"]
LAUNCH = [executable(), "launch", "--pservers=2", "--trainers=2", "--log-dir=log"]
# Of 24 backward passes. Each script has saved after the 8th or earlier, and has stepped since.
KILLED_AFTER = 14


class Case(NamedTuple):
    script: Path
    arguments: str
    weights: str
    saving_flags: str = "--no-checkpoints"


CASES = {
    "trainer": Case(
        EXAMPLES / "trainer_gpt2/train.py",
        "{gpt2}/text --model={gpt2} --out=out --steps=12 --save_every=4 --length=8 --lr=0.001",
        "out/model.safetensors",
    ),
    "lightning": Case(
        EXAMPLES / "lightning/train.py", "--out=out --epochs=3 --ratings=1000", "out/last.ckpt"
    ),
    "accelerate": Case(HERE / "train_with_accelerate.py", "", "out/model.safetensors"),
    "rechub": Case(
        HERE / "train_with_rechub.py",
        "",
        "model.safetensors",
        "--checkpoints=saved --checkpoint-every=5",
    ),
}


@pytest.fixture(scope="module")
def gpt2(tmp_path_factory):
    """A folder with a tiny model that has dropout, its tokenizer and a text."""
    folder, words = tmp_path_factory.mktemp("gpt2"), [f"w{n}" for n in range(30)]
    torch.manual_seed(0)
    shape = {"n_positions": 8, "n_embd": 16, "n_layer": 1, "n_head": 2}
    config = GPT2Config(vocab_size=30, bos_token_id=0, eos_token_id=0, **shape)
    GPT2LMHeadModel(config).save_pretrained(folder)
    tokenizer = Tokenizer(models.WordLevel({word: n for n, word in enumerate(words)}, "w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    (folder / "text").write_text(" ".join(words[n] for n in torch.randint(30, (8 * 48,))))
    return folder


def run(launcher, case, gpt2, folder, killed_after=0):
    arguments = [word.format(gpt2=gpt2) for word in case.arguments.split()]
    packages = Path(blockmap.__file__).absolute().parents[1]
    return subprocess.run(
        [*launcher, HERE / "killed_once.py", str(killed_after), case.script, *arguments],
        cwd=folder,
        env=os.environ | {"OMP_NUM_THREADS": "1", "PYTHONPATH": str(packages)},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=300,
        check=False,
    )


def weights_in(path):
    if path.suffix == ".ckpt":
        return {name: each.numpy() for name, each in torch.load(path)["state_dict"].items()}
    return load_file(path)


@pytest.fixture(scope="module", params=CASES)
def plain_run(request, gpt2, tmp_path_factory):
    """The case, and the weights and the count of passes of an unbroken run without blockmap."""
    case, folder = CASES[request.param], tmp_path_factory.mktemp("plain")
    lines = case.script.read_text().splitlines(keepends=True)
    plain = folder / "plain.py"
    plain.write_text("".join(line for line in lines if not line.endswith("  # blockmap\n")))
    job = run(TORCHRUN, case._replace(script=plain), gpt2, folder)
    assert job.returncode == 0, job.stdout
    return case, weights_in(folder / case.weights), len((folder / "passes").read_text())


@pytest.mark.parametrize("launcher", ["torchrun", "launch"])
def test_a_killed_job_ends_where_the_plain_run_does(plain_run, launcher, gpt2, tmp_path):
    case, want, passes = plain_run
    if launcher == "torchrun":
        # Here the user runs the command again, and `launch` restarts the job by itself.
        assert run(TORCHRUN, case, gpt2, tmp_path, KILLED_AFTER).returncode != 0
        command = TORCHRUN
    else:
        command = [*LAUNCH, *case.saving_flags.split(), "--max-restarts=1", "--", sys.executable]
    job = run(command, case, gpt2, tmp_path, KILLED_AFTER)
    assert job.returncode == 0, job.stdout
    before, after = map(len, (tmp_path / "passes").read_text().split("!"))
    assert before == KILLED_AFTER
    assert passes - before < after < passes, "it has not gone on from a checkpoint"
    got = weights_in(tmp_path / case.weights)
    assert_close(got, want)
