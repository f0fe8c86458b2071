"""PyTorch on a GPU, in true float32 with fused Adam: eager, and captured in a CUDA graph."""

from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from benchmarks.contenders.torch import steps, wide
from benchmarks.harness.training import Step
from benchmarks.suites.gpu import OnGpu
from benchmarks.tasks.workloads import Workload

torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
torch.backends.cudnn.benchmark = True

wide.OPTIMIZERS["Adagrad"] = partial(torch.optim.Adagrad, foreach=True)  # None is fused here.

WARM_UP_STEPS = 3


class Eager(steps.Eager):
    def __init__(self, task: OnGpu) -> None:
        super().__init__(task.workload)

    def make_model(self, workload: Workload) -> nn.Module:
        return super().make_model(workload).cuda()

    def convert(self, array: np.ndarray) -> Tensor:
        return super().convert(array).cuda()


class Graphed(Eager):
    """Forward, backward and the update are one graph. Each batch is copied to its inputs."""

    def make_optimizer(self) -> torch.optim.Optimizer:
        for module in self.model.modules():
            module.sparse = False  # The size of a sparse gradient changes, which no graph can.
        optimizer = super().make_optimizer()
        for group in optimizer.param_groups:
            group["capturable"] = True
        return optimizer

    def make_step(self) -> Step:
        inputs = [self.convert(array) for array in self.workload.batches()[0]]
        self.warm_up(inputs)
        graph, compute_loss = torch.cuda.CUDAGraph(), self.make_loss()
        self.optimizer.zero_grad()
        with torch.cuda.graph(graph):
            loss = compute_loss(*inputs)
            loss.backward()
            self.optimizer.step()
        first, second = inputs

        def step(x: Tensor, y: Tensor) -> float:
            first.copy_(x)
            second.copy_(y)
            graph.replay()
            return loss.item()

        return step

    def warm_up(self, inputs: list[Tensor]) -> None:
        """Capture needs some steps on a side stream first. Their effect is then undone."""
        start = {name: each.clone() for name, each in self.model.state_dict().items()}
        step, stream = super().make_step(), torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            for _ in range(WARM_UP_STEPS):
                step(*inputs)
        torch.cuda.current_stream().wait_stream(stream)
        self.model.load_state_dict(start)
        for state in self.optimizer.state.values():
            for each in state.values():
                each.zero_()


class WideEager(Eager, wide.Eager):
    pass


class WideGraphed(Graphed, wide.Eager):
    pass
