"""A classifier of 8 x 8 images of digits. Needs Paddle 1.8.5."""

from pathlib import Path

from paddle import fluid
from paddle.fluid import layers

from examples.export import save


def main() -> None:
    image = fluid.data("image", [-1, 64], "float32")
    label = fluid.data("label", [-1, 1], "int64")
    hidden = layers.fc(image, 256, act="relu")
    hidden = layers.fc(hidden, 64, act="relu")
    loss = layers.mean(layers.softmax_with_cross_entropy(layers.fc(hidden, 10), label))
    fluid.optimizer.Adam(0.003).minimize(loss)
    save(fluid.default_main_program(), fluid.default_startup_program(), Path(__file__).parent)


if __name__ == "__main__":
    main()
