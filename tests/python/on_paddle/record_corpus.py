"""Usage, with Paddle 1.8.5: record_corpus.py CORPUS OUT

Runs the corpus's convolution and RNNs on random batches, and writes a folder for each.
"""

import json
import sys
from pathlib import Path

import numpy as np
import paddle.fluid
from recording import record

dice = np.random.RandomState(0)


def images():
    return {"image": dice.rand(8, 1, 28, 28).astype("f"), "label": dice.randint(10, size=(8, 1))}


def sentences():
    lengths = dice.randint(1, 12, size=8)
    words = dice.randint(5000, size=(lengths.sum(), 1))
    return {"words": (words, lengths), "label": dice.randint(2, size=(8, 1))}


def series():
    return {"x": dice.randn(12, 8, 32).astype("f"), "y": dice.randn(8, 1).astype("f")}


corpus, out = map(Path, sys.argv[1:])
for name, batch in [("conv_bn", images), ("rnn_while", sentences), ("rnn_static", series)]:
    main, startup = (
        paddle.fluid.Program.parse_from_string((corpus / name / file).read_bytes())
        for file in ("main.pb", "startup.pb")
    )
    for op in main.global_block().ops + startup.global_block().ops:
        if op.has_attr("dropout_prob"):  # Releases draw different masks.
            op._set_attr("dropout_prob", 0.0)
        if op.has_attr("seed"):
            op._set_attr("seed", int(dice.randint(1, 2**31)))
    main, startup = main.clone(), startup.clone()  # Serializing misses such edits otherwise.
    (out / name).mkdir()
    (out / name / "main.pb").write_bytes(main.desc.serialize_to_string())
    (out / name / "startup.pb").write_bytes(startup.desc.serialize_to_string())
    loss = json.loads((corpus / name / "facts.json").read_text())["loss"]
    record(paddle, main, startup, loss, [batch() for _ in range(10)], out / name / "run.npz")
