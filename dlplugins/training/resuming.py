"""The checkpoint of a `fit`: what it must match to be resumed, and what it adds to `save`."""

import json
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from dlplugins.core.errors import CheckpointError
from dlplugins.core.merging import is_builtin
from dlplugins.training.checkpoints import PathLike, contexts_of, gather, restore
from dlplugins.training.dataset import digest, fingerprint
from dlplugins.training.files import read_file, write_file
from dlplugins.training.history import History


def _plain(value: Any) -> Any:
    """As JSON holds it. What JSON cannot hold is a dict that only describes it."""
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, tuple | list):
        return [_plain(each) for each in value]
    if isinstance(value, Path | np.dtype):
        return str(value)
    if isinstance(value, np.ndarray | np.generic):
        return {"described": f"array {digest([np.asarray(value)]):08x}"}
    if isinstance(value, partial):
        return _plain({"function": value.func, "arguments": value.args, **value.keywords})
    if isinstance(value, dict):
        return {
            "described": json.dumps(
                {str(key): _plain(each) for key, each in value.items()}, sort_keys=True
            )
        }
    return {"described": getattr(value, "__qualname__", type(value).__qualname__)}


class FitCheckpoint:
    def __init__(self, path: PathLike, trainer: Any, data: Any, validation: Any) -> None:
        self.path, self._model = Path(path), trainer.model
        self._contexts = contexts_of(trainer.model, trainer.hp)
        self._on_leader = trainer.hp.on_leader
        self._identity = {
            "plugins": [
                [p.__name__ for p in hp.plugins if not is_builtin(p)] for hp in self._contexts
            ],
            "data": [fingerprint(each) for each in (data, validation) if each is not None],
            "loss": _plain(trainer.loss),
        }
        self._start = self._settings()

    def _settings(self) -> dict[str, Any]:
        """Everything besides `State` that a run may change on the way."""
        found = {
            f"{number}/{name}": getattr(hp, name)
            for number, hp in enumerate(self._contexts)
            for name, declared in hp.hyperparameters.items()
            if not declared.is_incidental
        }
        for path, weight in self._model.weights().items():
            found[f"weight {path}/trainable"] = weight.trainable
            found |= {
                f"weight {path}/{name}": knob.read() for name, knob in weight._overrides.value
            }
        for path, part in {"": self._model, **self._model.models()}.items():
            found[f"model {path}/training"] = part.training
        return {key: _plain(value) for key, value in found.items()}

    def _assign(self, key: str, value: Any) -> None:
        owner, _, name = key.rpartition("/")
        kind, _, path = owner.partition(" ")
        if kind == "model":
            {"": self._model, **self._model.models()}[path]._training = value
        elif kind != "weight":
            setattr(self._contexts[int(owner)], name, value)
        elif name == "trainable":
            self._model.weights()[path].trainable = value
        else:
            weight = self._model.weights()[path]
            weight.hp.group(weight, **{name: value})

    def save(self, history: History, stopped: bool) -> None:
        tensors, record = gather(self._model, self._contexts)
        fit = {
            "start": self._start,
            "now": self._settings(),
            "history": history,
            "stopped": stopped,
        }
        write_file(self.path, tensors, record | {"fit": self._identity | fit})

    def _differences(self, fit: dict[str, Any]) -> list[str]:
        found = [f"the {name}" for name, value in self._identity.items() if fit[name] != value]
        # The same objects may be fitted on, with the settings that the last `fit` left them.
        if self._start not in (fit["start"], fit["now"]):
            keys = [
                key
                for key in self._start | fit["start"]
                if self._start.get(key) != fit["start"].get(key)
            ]
            found += [
                f"`{key.removeprefix('0/')}` (then {fit['start'].get(key)!r}, "
                f"now {self._start.get(key)!r})"
                for key in keys[:6]
            ]
        return found

    def _changed_by(self, fit: dict[str, Any]) -> dict[str, Any]:
        """What that run had changed, and the caller has not changed since."""
        then = fit["start"]
        return {
            key: value
            for key, value in fit["now"].items()
            if (key in self._start) == (key in then)
            and self._start.get(key) == then.get(key) != value
        }

    def resume(self, insist: bool) -> tuple[History, bool]:
        """Loads the file. Returns the history so far, and whether that run had been stopped."""
        tensors, record = self._on_leader(lambda: read_file(self.path))
        fit = record.get("fit")
        differences = [] if fit is None else self._differences(fit)
        if not insist and (fit is None or differences):
            reason = (
                f"is of a run that differs in {', '.join(differences)}"
                if fit
                else "was not written by `fit`"
            )
            raise CheckpointError(
                f"{self.path} {reason}. Pass `resume=True` to go on from it anyway, "
                "or `resume=False` to start again and overwrite it."
            )
        changed = {} if fit is None else self._changed_by(fit)
        for key, value in changed.items():
            if isinstance(value, dict) and not insist:
                raise CheckpointError(
                    f"That run assigned `{key}` a value that a checkpoint cannot hold. "
                    "Assign it again, and pass `resume=True`."
                )
        restore(tensors, record, self._model, self._contexts, False, "model" if insist else True)
        if fit is None:
            return History(), False
        for key, value in changed.items():
            if not isinstance(value, dict) and not key.endswith("/seed"):
                self._assign(key, value)
        if self._start == fit["now"]:
            self._start = fit["start"]
        return History(fit["history"]), fit["stopped"] and not insist
