"""Writes the handwritten digits as two feeds. Needs scikit-learn and safetensors.

The data is "Optical Recognition of Handwritten Digits" by E. Alpaydin and C. Kaynak (1998), from
the UCI Machine Learning Repository, under CC BY 4.0: the 1,797 images that scikit-learn ships.
"""

from pathlib import Path

from safetensors.numpy import save_file
from sklearn.datasets import load_digits

CREDIT = (
    "Optical Recognition of Handwritten Digits, E. Alpaydin and C. Kaynak, 1998, "
    "UCI Machine Learning Repository, CC BY 4.0. Changed: split in two, pixels divided by 16."
)


def main() -> None:
    pixels, digits = load_digits(return_X_y=True)
    images = (pixels / 16).astype("float32")
    labels = digits.astype("int64").reshape(-1, 1)
    for name, held_out in (("train", False), ("held_out", True)):
        rows = [row for row in range(len(labels)) if (row % 5 == 0) == held_out]
        save_file(
            {"image": images[rows], "label": labels[rows]},
            Path(__file__).with_name(f"{name}.safetensors"),
            metadata={"credit": CREDIT},
        )


if __name__ == "__main__":
    main()
