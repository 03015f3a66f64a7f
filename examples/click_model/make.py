"""Whether a user clicks on an item, from two embedding tables. Needs Paddle 1.8.5."""

from pathlib import Path

from paddle import fluid
from paddle.fluid import layers

from examples.export import save


def main() -> None:
    user = fluid.data("user", [-1, 1], "int64")
    item = fluid.data("item", [-1, 1], "int64")
    clicked = fluid.data("clicked", [-1, 1], "float32")
    user_vector = layers.embedding(
        user, [1_000_000, 16], is_sparse=True, is_distributed=True, param_attr="user_table"
    )
    item_vector = layers.embedding(item, [10_000, 16], is_sparse=True, param_attr="item_table")
    hidden = layers.fc(layers.concat([user_vector, item_vector], axis=1), 64, act="relu")
    loss = layers.mean(layers.sigmoid_cross_entropy_with_logits(layers.fc(hidden, 1), clicked))
    fluid.optimizer.Adagrad(0.05).minimize(loss)
    save(fluid.default_main_program(), fluid.default_startup_program(), Path(__file__).parent)


if __name__ == "__main__":
    main()
