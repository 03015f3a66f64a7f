"""PyTorch's mean of 4 gradients and its fused Adam on 16M floats on a GPU, as a JSON object."""

import json
import statistics
import time

import torch

ELEMENTS, GRADIENTS, ROUNDS = 1 << 24, 4, 31


def main() -> None:
    gradients = torch.ones(GRADIENTS, ELEMENTS, device="cuda")
    parameter = torch.zeros(ELEMENTS, device="cuda", requires_grad=True)
    parameter.grad = torch.empty_like(parameter)
    optimizer = torch.optim.Adam([parameter], lr=0.001, fused=True)
    seconds = []
    for _ in range(ROUNDS):
        torch.cuda.synchronize()
        start = time.perf_counter()
        torch.mean(gradients, dim=0, out=parameter.grad)
        optimizer.step()
        torch.cuda.synchronize()
        seconds.append(time.perf_counter() - start)
    milliseconds = round(1000 * statistics.median(seconds), 3)
    print(json.dumps({"torch": torch.__version__, "update_ms": milliseconds}))


if __name__ == "__main__":
    main()
