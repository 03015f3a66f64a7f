"""Runs single ops and their gradients in Paddle 1.8.5 or 2.6.2, and stores what they give.

A case is the tensors "<case>/program" (a ProgramDesc as bytes), "<case>/in/<variable>" and
"<case>/out/<variable>". The input "seed" is the gradient of the op's first output.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np
import paddle
from safetensors.numpy import save_file

from examples.export import strip_call_stacks

ERA = int(paddle.__version__[0])
if ERA == 1:
    from paddle import fluid as base
else:
    from paddle import base

    paddle.enable_static()

random = np.random.RandomState(0)
tensors: dict[str, np.ndarray] = {}
counts: dict[str, int] = {}


def real(*shape: int) -> np.ndarray:
    return np.asarray(random.normal(size=shape))


def fraction(*shape: int) -> np.ndarray:
    return random.uniform(0.1, 0.9, shape)


def distribution(*shape: int, axis: int = -1) -> np.ndarray:
    weights = fraction(*shape)
    return weights / weights.sum(axis, keepdims=True)


def ints(values: Any, dtype: str = "int64") -> np.ndarray:
    return np.array(values, dtype)


def case(op: str, outputs: str = "Out", *, by: str = "X Y", **arguments: Any) -> None:
    """Arrays and tuples of them are inputs, and the rest attributes. `by` lists the slots that get
    gradients. An output slot that is listed twice has two variables."""
    main = base.Program()
    block = main.global_block()
    feed, inputs, attributes, varied = {}, {}, {}, []
    for slot, value in arguments.items():
        if not isinstance(value, (np.ndarray, tuple)):
            attributes[slot] = value
            continue
        for index, array in enumerate(value if isinstance(value, tuple) else (value,)):
            variable = block.create_var(name=f"{slot}{index}", shape=array.shape, dtype=array.dtype)
            variable.stop_gradient = slot not in by.split()
            feed[variable.name] = array
            inputs.setdefault(slot, []).append(variable)
            varied += [] if variable.stop_gradient else [variable]
    slots: dict[str, list[Any]] = {}
    results = []
    for index, slot in enumerate(outputs.split()):
        variable = block.create_var(name=f"result{index}", dtype="float64")
        slots.setdefault(slot, []).append(variable)
        results += [] if slot in ("XShape", "Mask") else [variable]
    block.append_op(type=op, inputs=inputs, outputs=slots, attrs=attributes)

    def run() -> list[np.ndarray]:
        executor = base.Executor(base.CPUPlace())
        return executor.run(main.clone(), feed=dict(feed), fetch_list=[v.name for v in results])

    with base.program_guard(main, base.Program()):
        if varied:
            first = run()[0]
            seed = real(*first.shape).astype(first.dtype)
            results[0].desc.set_shape(list(seed.shape))
            given = block.create_var(name="seed", shape=seed.shape, dtype=seed.dtype)
            feed["seed"] = seed
            results += base.gradients(results[0], varied, given)
        values = run()
    counts[op] = counts.get(op, 0) + 1
    name = f"{op}_{counts[op]}"
    strip_call_stacks(main)
    tensors[f"{name}/program"] = np.frombuffer(main.desc.serialize_to_string(), np.uint8)
    tensors.update({f"{name}/in/{key}": value for key, value in feed.items()})
    tensors.update({f"{name}/out/{v.name}": value for v, value in zip(results, values)})


def elementwise() -> None:
    for op in ("relu", "sigmoid", "tanh", "square", "exp", "sin", "cos", "abs", "gelu"):
        case(op, X=real(2, 3))
    for op in ("sqrt", "rsqrt", "reciprocal", "log"):
        case(op, X=fraction(2, 3))
    for op in ("floor", "ceil", "sign"):
        case(op, X=3 * real(2, 3))
    case("gelu", X=real(5), approximate=True)
    case("leaky_relu", X=real(6), alpha=0.25)
    case("pow", X=fraction(3), factor=2.5)
    case("scale", X=real(3), scale=1.5, bias=0.5)
    case("scale", X=real(3), scale=1.5, bias=0.5, bias_after_scale=False)
    case("clip", X=real(8), min=-0.5, max=0.25)
    case("clip_by_norm", by="", X=real(2, 4).astype("float32"), max_norm=0.5)
    case("sum", X=(real(2, 3), real(2, 3), real(2, 3)))
    for op in ("add", "sub", "mul", "div"):
        case(f"elementwise_{op}", X=fraction(2, 3, 4), Y=fraction(3), axis=1)
    for op in ("max", "min", "pow"):
        case(f"elementwise_{op}", X=fraction(2, 4), Y=fraction(4))
    for op in ("elementwise_add", "elementwise_sub"):
        case(op, X=real(2, 3), Y=real(2, 3))
        case(op, X=real(2, 3), Y=real(1))
        case(op, X=real(3), Y=real(2, 3))
        case(op, X=real(2, 1, 4), Y=real(3, 1))
        case(op, X=real(2, 3, 4), Y=real(2, 1), axis=0)
    for op in ("less_than", "less_equal", "greater_than", "greater_equal", "equal", "not_equal"):
        case(op, by="", X=ints([1, 2, 3]), Y=ints([2]))


def products() -> None:
    case("mul", X=real(3, 4), Y=real(4, 2))
    case("mul", X=real(2, 3, 2), Y=real(6, 1))
    case("mul", X=real(2, 3, 4), Y=real(2, 2, 3), x_num_col_dims=2, y_num_col_dims=2)
    kinds = [("matmul", "transpose_X", "transpose_Y")]
    kinds += [("matmul_v2", "trans_x", "trans_y")] if ERA > 1 else []
    for op, flip_x, flip_y in kinds:
        case(op, X=real(3, 4), Y=real(4, 2))
        case(op, X=real(4, 3), Y=real(4, 2), **{flip_x: True})
        case(op, X=real(2, 3, 4), Y=real(2, 4), **{flip_y: True})
        case(op, X=real(2, 4, 3), Y=real(2, 5, 4), **{flip_x: True, flip_y: True})
        case(op, X=real(3, 4), Y=real(2, 4, 2))
        case(op, X=real(4), Y=real(4))
        case(op, X=real(3, 4), Y=real(4))
        case(op, X=real(4), Y=real(2, 4, 3))
    case("matmul", X=real(3, 4), Y=real(4, 2), alpha=0.5)
    if ERA > 1:
        case("matmul_v2", X=real(2, 1, 2, 3), Y=real(1, 3, 3, 2))
        case("matmul_v2", X=real(2, 4, 3), Y=real(4), trans_x=True)


def reductions() -> None:
    case("mean", X=real(2, 3))
    case("squared_l2_norm", X=real(2, 3).astype("float32" if ERA == 1 else "float64"))
    for op in ("reduce_sum", "reduce_mean"):
        case(op, X=real(2, 3, 4), dim=[1])
        case(op, X=real(2, 3, 4), dim=[0, -1], keep_dim=True)
        case(op, X=real(2, 3), dim=[0], reduce_all=True)
    if ERA > 1:  # In these forms Paddle 1.8 reads memory that it has not written.
        case("reduce_mean", X=real(2, 3), dim=[0, 1])
        case("reduce_sum", X=real(2, 3), dim=[0], reduce_all=True, keep_dim=True)
    case("reduce_sum", by="", X=ints([[1, 2], [3, -9]], "int32"), dim=[1])


def shapes() -> None:
    both = "Out XShape"
    case("reshape", X=real(2, 6), shape=[3, -1])
    case("reshape2", both, X=real(2, 3, 4), shape=[0, -1, 2])
    case("reshape2", both, X=real(2, 6), Shape=ints([4, 3], "int32"), shape=[4, 3])
    sizes = (ints([-1], "int32"), ints([4], "int32"))
    case("reshape2", both, X=real(2, 6), ShapeTensor=sizes, shape=[-1, 4])
    case("squeeze2", both, X=real(2, 1, 3, 1), axes=[-1])
    case("squeeze2", both, X=real(2, 1, 3, 1), axes=[])
    case("unsqueeze2", both, X=real(2, 3), axes=[0, -1])
    case("flatten2", both, X=real(2, 3, 2), axis=2)
    case("transpose2", both, X=real(2, 3, 4), axis=[1, 2, 0])
    case("transpose2", both, X=real(2, 3, 2), axis=[1, 0, 2])
    case("slice", by="Input", Input=real(3, 4, 2), axes=[0, 1], starts=[1, -3], ends=[9, -1])
    column = {"axes": [1], "starts": [2], "ends": [3], "decrease_axis": [1]}
    case("slice", by="Input", Input=real(3, 4), **column)
    case("shape", by="", Input=real(3, 4))
    case("concat", X=(real(2, 1, 2), real(2, 3, 2)), axis=1)
    case("concat", X=(real(2, 1), real(2, 3), real(2, 2)), axis=-1)
    case("concat", X=(real(1, 2), real(3, 2)), AxisTensor=ints([0], "int32"))
    case("stack", "Y", X=(real(2, 3), real(2, 3)), axis=1)
    case("stack", "Y", X=(real(2, 3), real(2, 3)), axis=-1)
    case("split", "Out Out", X=real(2, 4), num=2, axis=1)
    case("split", "Out Out Out", X=real(6, 2), sections=[1, -1, 2], axis=0)
    if ERA > 1:
        case("flatten_contiguous_range", both, X=real(2, 3, 2, 2), start_axis=1, stop_axis=-2)


def lookups() -> None:
    for op, ids in (
        ("lookup_table", ints([[[1], [4]], [[1], [0]]])),
        ("lookup_table_v2", ints([[1, 4], [1, 0]])),
    ):
        case(op, by="W", W=real(5, 3), Ids=ids)
        case(op, by="W", W=real(5, 3), Ids=ids, padding_idx=4)


def losses() -> None:
    labels = ints([[2], [0], [1]])
    case("softmax", X=real(2, 4))
    case("softmax", X=real(2, 3, 2), axis=1)
    case("softmax", X=np.array([[0.0, -100.0, 1.0]]))
    fused = ("softmax_with_cross_entropy", "Loss Softmax")
    case(*fused, by="Logits", Logits=real(3, 4), Label=labels)
    case(*fused, by="Logits", Logits=real(2, 3, 2), Label=ints([[[0, 2]], [[1, 1]]]), axis=1)
    case(*fused, by="Logits", Logits=real(3, 4), Label=distribution(3, 4), soft_label=True)
    soft = distribution(2, 3, 2, axis=1)
    case(*fused, by="Logits", Logits=real(2, 3, 2), Label=soft, soft_label=True, axis=1)
    case(*fused, by="Logits", Logits=real(3, 4), Label=labels, ignore_index=0)
    for ignored in (-100, 0):
        given = {"X": distribution(3, 4), "Label": labels, "ignore_index": ignored}
        case("cross_entropy", "Y", **given)
        case("cross_entropy2", "Y MatchX XShape", **given)
    case("cross_entropy", "Y", X=distribution(3, 4), Label=distribution(3, 4), soft_label=True)
    clicks = np.array([[1.0, 0.0], [-1.0, 0.25]])
    sigmoid = "sigmoid_cross_entropy_with_logits"
    case(sigmoid, X=20 * real(2, 2), Label=fraction(2, 2))
    case(sigmoid, X=real(2, 2), Label=clicks, ignore_index=-1)
    case(sigmoid, X=real(2, 2), Label=clicks, ignore_index=-1, normalize=True)
    case("bce_loss", X=fraction(3, 2), Label=fraction(3, 2))
    # Paddle has it in float32 only.
    given = {key: fraction(3, 1).astype("float32") for key in ("Predicted", "Labels")}
    case("log_loss", "Loss", by="Predicted", epsilon=1e-4, **given)
    if ERA > 1:
        case("log_softmax", X=real(2, 3, 2), axis=1)
        case(*fused, by="Logits", Logits=distribution(3, 4), Label=labels, use_softmax=False)
        case(*fused, by="Logits", Logits=real(3, 4), Label=ints([[2], [-100], [1]], "int32"))


def rankings() -> None:
    case("top_k", "Out Indices", by="", X=real(3, 5), k=2)
    case("arg_max", by="", X=real(2, 4, 3), axis=1)
    guesses = {"Out": fraction(3, 2).astype("float32"), "Indices": ints([[0, 1], [2, 1], [3, 0]])}
    case("accuracy", "Accuracy Correct Total", by="", Label=ints([[1], [0], [3]]), **guesses)
    case("dropout", "Out Mask", by="", X=real(2, 3), dropout_prob=0.25, is_test=True)
    if ERA > 1:
        case("top_k_v2", "Out Indices", by="", X=real(4, 3), k=2, axis=0, largest=False)


def main() -> None:
    for add_cases in (elementwise, products, reductions, shapes, lookups, losses, rankings):
        add_cases()
    save_file(tensors, str(Path(__file__).with_name(f"op_results_v{ERA}.safetensors")))


if __name__ == "__main__":
    main()
