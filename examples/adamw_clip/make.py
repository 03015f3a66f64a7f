"""A classifier trained by AdamW with a global-norm clip. Needs Paddle 2.6."""

from pathlib import Path

import paddle
from paddle import nn, static

from examples.export import save


def main() -> None:
    paddle.enable_static()
    image = static.data("image", [-1, 64], "float32")
    label = static.data("label", [-1, 1], "int64")
    model = nn.Sequential(
        nn.Linear(64, 512), nn.ReLU(), nn.Linear(512, 64), nn.ReLU(), nn.Linear(64, 10)
    )
    loss = nn.functional.cross_entropy(model(image), label)
    clip = nn.ClipGradByGlobalNorm(1.0)
    paddle.optimizer.AdamW(0.003, weight_decay=0.01, grad_clip=clip).minimize(loss)
    save(static.default_main_program(), static.default_startup_program(), Path(__file__).parent)


if __name__ == "__main__":
    main()
