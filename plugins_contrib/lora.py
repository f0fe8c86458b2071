"""Low-rank adaptation (Hu et al., 2022)."""

from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Annotated, Any

import numpy as np

from dlplugins import (
    CompositionError,
    Count,
    Defining,
    Layer,
    Models,
    Positive,
    Satisfies,
    UnsupportedError,
    Weight,
    nn,
)

_PROBE_ROWS, _COMPARED_ROWS = 4, 64
_LEAST_KEPT = 0.9
_PATHS_SHOWN = 6


def _patterns(given: Any) -> tuple[str, ...] | None:
    return None if given is None else (given,) if isinstance(given, str) else tuple(given)


def _are_patterns(given: object) -> bool:
    is_list = isinstance(given, list | tuple) and all(isinstance(each, str) for each in given)
    return given is None or (bool(given) and (is_list or isinstance(given, str)))


class LoRA(Models):
    """Freezes a `Dense`, and adds `x @ lora_down @ lora_up * lora_alpha / lora_rank` to it.

    `lora_up` starts at zero. Each `Dense` is adapted as it is made, unless there are
    `lora_targets`: patterns for their paths, as in `["*attention*"]`, which `hp.adapt(model)`
    applies. That freezes the rest of the model too, and `hp.pretrained` calls it for you.
    """

    lora_rank: Count = 4
    lora_alpha: Defining[Positive] = 4.0
    lora_targets: Annotated[Any, Satisfies("patterns for paths", _are_patterns, _patterns)] = None

    class Dense(Models.Dense):
        hp: "LoRA"
        adapter_factors = ("lora_down", "lora_up")
        lora_down: Weight | None = None
        lora_up: Weight | None = None
        _is_considered = False

        def __init__(self, *arguments: Any, **keywords: Any) -> None:
            super().__init__(*arguments, **keywords)
            if self.hp.lora_targets is None:
                self.trainable = False
                self._hold_adapter(True)

        def forward(self, x: Any) -> Layer:
            base = super().forward(x)
            if self.lora_up is None:
                self._require_considered()
                return base
            adapted = self.hp.NDArrayLayer(x).astype(base.dtype) @ self.lora_down @ self.lora_up
            return base + adapted * (self.hp.lora_alpha / len(self.lora_up))

        def merged_weight(self) -> np.ndarray:
            """`weight` with the adapter folded in."""
            if self.lora_down is None or self.lora_up is None:
                return np.asarray(self.weight.data)
            change = self.lora_down.data @ self.lora_up.data
            return np.asarray(self.weight.data + change * (self.hp.lora_alpha / len(self.lora_up)))

        def merge(self) -> None:
            """Folds the adapter into `weight`, and zeroes it. Refuses if any output would change.

            Averages of its weights start again, from the merged values.
            """
            self.hp.merge(self)

        def _require_considered(self) -> None:
            if self.hp.lora_targets is not None and not self._is_considered and self.trainable:
                raise CompositionError(
                    "`lora_targets` have not been applied to this `Dense`, so it would train in "
                    "full. Paths are known once a model is whole: load its weights, and call "
                    "`hp.adapt(model)`. For a part that is meant to, `hp.adapt(part, new=[part])`."
                )

        def _hold_adapter(self, is_adapted: bool) -> None:
            self._is_considered = True
            if not is_adapted:
                if (
                    self.lora_up is not None and not self.lora_up.data.any()
                ):  # It has learnt nothing.
                    self.lora_down = self.lora_up = None
            elif self.lora_down is None or self.lora_up is None:
                (inputs, outputs), rank = self.weight.shape, self.hp.lora_rank
                self.lora_down = self.hp.weight((inputs, rank), nn.init.lecun_uniform())
                self.lora_up = self.hp.weight((rank, outputs), nn.init.constant(0))
            else:
                self.lora_down.trainable = self.lora_up.trainable = True

    def adapt(self, model: nn.Model, new: Iterable[nn.Model] = ()) -> None:
        super().adapt(model, new := list(new))
        own = {id(part) for each in new for part in (each, *each.models().values())}
        dense = {path: x for path, x in _dense_parts(model).items() if id(x) not in own}
        patterns = self.lora_targets or ()
        for pattern in patterns if id(model) not in own else ():
            if not any(fnmatchcase(path, pattern) for path in dense):
                raise CompositionError(
                    f"The pattern {pattern!r} of `lora_targets` matches no `Dense`. Their paths "
                    f"are like these: {', '.join(list(dense)[:_PATHS_SHOWN]) or 'none'}."
                )
        model.trainable = False
        for path, part in _dense_parts(model).items():
            is_target = not patterns or any(fnmatchcase(path, each) for each in patterns)
            part._hold_adapter(is_target and path in dense)  # noqa: SLF001
        for each in new:
            each.trainable = True

    def merge(self, model: nn.Model) -> None:
        """Merges every adapter in a model, or none if one cannot be."""
        adapted = {x: x.lora_up for x in _dense_parts(model).values() if x.lora_up is not None}
        changing = {dense: up for dense, up in adapted.items() if up.data.any()}
        users = nn.Model.other_users(changing, "weight")
        for dense, up in changing.items():
            self._require_same_outputs(dense, _merged(dense, up), users.get(dense))
            self._require_change_kept(dense)
        for dense, up in adapted.items():
            if dense not in changing and dense.weight.storage:
                continue
            dense.weight.store_frozen_as(None)  # In few bits, it would round back to what it was.
            for weight, data in _merged(dense, up).items():
                weight.data = data
            for weight in dense.weights().values():
                weight.restart()

    def _require_same_outputs(
        self, dense: "LoRA.Dense", merged: dict[Weight, np.ndarray], use: str | None
    ) -> None:
        refusal = f"Cannot merge the adapter into `{dense.weight.name}`"
        if use:
            raise UnsupportedError(
                f"{refusal}: `{use}` uses that weight without the adapter, and would change "
                "too. Leave it unmerged, or give that use a weight of its own."
            )
        probe = np.random.default_rng(0).normal(size=(_PROBE_ROWS, len(dense.weight)))
        before = dense(probe).predict()
        with self.replaced(merged):
            after = dense(probe).predict()
        if not np.max(abs(after - before)) <= self.rounding_error * np.max(abs(before)):
            raise UnsupportedError(
                f"{refusal}: its output would change, since it is not `x @ weight + bias` "
                "with finite weights. Another plugin may extend `Dense`. Leave it unmerged."
            )

    def _require_change_kept(self, dense: "LoRA.Dense") -> None:
        """Products that round their factors may round a small change away."""
        before, after = dense.weight.data, dense.merged_weight()
        rows = self.NDArrayLayer(
            np.eye(min(len(before), _COMPARED_ROWS), len(before), 0, before.dtype)
        )
        seen = ((rows @ after) - (rows @ before)).predict()
        change = (after - before)[: len(seen)]
        if np.vdot(seen, change).real < _LEAST_KEPT * np.vdot(change, change).real:
            raise UnsupportedError(
                f"Cannot merge the adapter into `{dense.weight.name}`: this context's products "
                "would round much of it away. Leave it unmerged, or merge without `MixedPrecision`."
            )


def _merged(dense: LoRA.Dense, up: Weight) -> dict[Weight, np.ndarray]:
    return {dense.weight: dense.merged_weight(), up: np.zeros(up.shape)}


def _dense_parts(model: nn.Model) -> dict[str, LoRA.Dense]:
    parts = {"": model, **model.models()}
    return {path: part for path, part in parts.items() if isinstance(part, LoRA.Dense)}
