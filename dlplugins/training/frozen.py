"""What `trainable_only` leaves out of a checkpoint, and how a load tells that it has changed."""

from collections.abc import Mapping

import numpy as np

from dlplugins.nn.members import joined
from dlplugins.nn.model import Model
from dlplugins.nn.parts import BatchNorm
from dlplugins.plugins.weights import Weight
from dlplugins.training.records import Fingerprint
from dlplugins.training.slots import CellSlot, Slot, slots_of

_SAMPLE, _LARGEST = 1024, 1e30
_SLACK, _INT8_SLACK = 0.01, 0.1
"""Shares of the sample's norm. The same weights after a trip through bfloat16, or int8, lie within."""
_WAVES = np.stack([wave(np.arange(1.0, _SAMPLE + 1) ** 2) for wave in (np.sin, np.cos)], axis=1)


def frozen_in(model: Model) -> dict[str, Slot]:
    """What no step changes: frozen weights, a frozen `BatchNorm`'s statistics, and constants."""
    paths = set()
    for path, part in {"": model, **model.parts_by_path()}.items():
        if isinstance(part, BatchNorm) and not part.trainable:
            paths |= {joined(path, "running_mean"), joined(path, "running_var")}
        elif isinstance(part, Weight) and not part.trainable:
            paths.add(path)
    return {n: slot for n, slot in slots_of(model, []).items() if n in paths or slot.is_constant}


def with_owners(paths: set[str]) -> set[str]:
    """With the norms whose statistics they are, since their `State` of training goes with those."""
    return paths | {x.removesuffix(".running_mean") for x in paths if x.endswith(".running_mean")}


def fingerprint(slot: Slot) -> Fingerprint:
    """The size, three sums of a sample, so that a large base costs little, and any wider slack."""
    if (value := slot.read()) is None:
        return [0, 0, 0, 0]
    array = np.asarray(value)
    at = np.linspace(0, array.size - 1, min(array.size, _SAMPLE), dtype=np.int64)
    sample = np.nan_to_num(array.flat[at].astype(float)).clip(-_LARGEST, _LARGEST)
    sums = np.linalg.norm(sample), *sample @ _WAVES[: len(sample)]
    is_int8 = isinstance(slot, CellSlot) and slot.storage not in (None, "bfloat16")
    return [array.size, *(float(f"{each:.4g}") for each in sums), *[_INT8_SLACK] * is_int8]


def changed_since(saved: Mapping[str, Fingerprint], slots: Mapping[str, Slot]) -> list[str]:
    def differs(name: str, then: Fingerprint) -> bool:
        if name not in slots:
            return True
        now = fingerprint(slots[name])
        slack = max([_SLACK, *now[4:], *then[4:]])
        return now[0] != then[0] or not np.allclose(now[1:4], then[1:4], 0, slack * then[1])

    return [name for name, then in saved.items() if differs(name, then)]
