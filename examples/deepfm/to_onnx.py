"""Writes a trained model's dense part as ONNX, and checks it in onnxruntime.

ONNX has no hashed table, so the graph takes the rows as inputs. A server looks them up in the
export, as this script does or with the C++ reader.
"""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

import criteo  # type: ignore[import-not-found]
import onnxruntime  # type: ignore[import-not-found]
import torch
from model import DeepFM, held_out_batch  # type: ignore[import-not-found]

import blockmap

INPUTS = ("weights", "factors", "counts")
TOLERANCE = 1e-5


class DensePart(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, model: DeepFM) -> None:
        super().__init__()
        self.linear, self.deep = model.linear, model.deep

    forward = DeepFM.score


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("log", type=Path)
    parser.add_argument("export", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--crosses", action="store_true", help="as it was trained")
    args = parser.parse_args()

    model, batch = DeepFM(args.crosses).eval(), held_out_batch(args.log)
    blockmap.torch.load_export(model, args.export)
    with torch.no_grad():
        rows, want = model.look_up(batch), model(batch).numpy()
    torch.onnx.export(
        DensePart(model).eval(),
        tuple(each[:2] for each in rows),
        args.out,
        input_names=INPUTS,
        dynamic_shapes=[{0: torch.export.Dim.DYNAMIC}] * len(INPUTS),
        external_data=False,
        verbose=False,
    )
    feed = {name: each.numpy() for name, each in zip(INPUTS, rows, strict=True)}
    (got,) = onnxruntime.InferenceSession(args.out).run(None, feed)
    gap = abs(got - want).max()
    print(f"onnxruntime is within {gap:.1e} of PyTorch on {len(want)} samples")
    if not gap < TOLERANCE:
        sys.exit(f"that is more than {TOLERANCE}")


if __name__ == "__main__":
    try:
        main()
    except (criteo.BadLog, blockmap.BadInput) as error:
        sys.exit(str(error))
