"""Prints a trained model's predictions. It is in no job, and has no optimizer."""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

import criteo  # type: ignore[import-not-found]
from model import DeepFM, predictions  # type: ignore[import-not-found]

import blockmap


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("log", type=Path)
    parser.add_argument("--crosses", action="store_true", help="as it was trained")
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--exports", type=Path, nargs="+", help="a whole one, and then its deltas")
    source.add_argument("--pservers", help="HOST:PORT of `blockmap serve`")
    args = parser.parse_args()

    model = DeepFM(args.crosses).eval()
    if args.pservers:
        blockmap.torch.connect(model, args.pservers)
    for path in args.exports or ():
        blockmap.torch.load_export(model, path)
    sys.stdout.write(predictions(model, args.log))


if __name__ == "__main__":
    try:
        main()
    except (criteo.BadLog, blockmap.BadInput, blockmap.JobFailed) as error:
        sys.exit(str(error))
