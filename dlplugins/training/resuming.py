"""The checkpoint of a `fit`: what it must match to be resumed, and what it adds to `save`."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from typing import Any

from toolz import keyfilter

from dlplugins.core.errors import CheckpointError
from dlplugins.core.paths import local_path
from dlplugins.graph.cell import Cell
from dlplugins.training import identity, probing
from dlplugins.training.best import Best
from dlplugins.training.checkpoints import contents, write_checkpoint
from dlplugins.training.dataset import extras_of
from dlplugins.training.descriptions import UNKNOWN
from dlplugins.training.files import opened
from dlplugins.training.history import History
from dlplugins.training.identity import is_described, plain, plain_by_name
from dlplugins.training.journal import Journal, all_or_nothing
from dlplugins.training.outlying import KEPT_BY_LOAD, Outlying
from dlplugins.training.records import Record, Tensors
from dlplugins.training.rehearsal import attributes_kept
from dlplugins.training.replacing import PathLike
from dlplugins.training.restoring import BEST_PREFIX, dispute_over, planned, restore
from dlplugins.training.slots import between_steps, contexts_of
from dlplugins.training.variables import read_variables, write_variables

_SETS = ("the data", "the validation data")
_SETTINGS_SHOWN = 6


@dataclass
class Resumed:
    history: History = field(default_factory=History)
    stopped: bool = False
    best: Best = field(default_factory=Best)
    is_summed: bool | None = None
    """Whether that run reported its loss as a total."""
    is_comparable: bool = True
    """Whether its scores are of the same model, loss and data, for all that can be told."""


class FitCheckpoint:
    def __init__(self, path: PathLike, trainer: Any, data: Any, validation: Any) -> None:
        self.path, self._trainer, self._model = local_path(path), trainer, trainer.model
        self._contexts = contexts_of(trainer.model, trainer.hp)
        self._sets = data, validation
        self._contents = dict(zip(_SETS, map(identity.contents_of, self._sets), strict=True))
        self._code = identity.code_of(trainer, self._contexts)
        self._wording = identity.wording_of(trainer)
        self._start, self._fixed = self._settings(), probing.fixed_parts(self._model)
        self._others = Outlying(self._model).digests()

    def _settings(self, convert: Callable[[Any], Any] = plain) -> dict[str, Any]:
        found = identity.settings_of(self._model, self._contexts)
        return {key: convert(value) for key, value in found.items()}

    def _assign(self, key: str, value: Any) -> None:
        owner, _, name = key.rpartition("/")
        kind, _, path = owner.partition(" ")
        if kind == "model":
            {"": self._model, **self._model.models()}[path].hold_own_mode(value)
        elif kind != "weight":
            setattr(self._contexts[int(owner)], name, value)
        elif name == "trainable":
            self._model.weights()[path].trainable = value
        else:
            weight = self._model.weights()[path]
            weight.hp.group(weight, **{name: value})

    def _probe(self) -> probing.Probe | None:
        sets = zip(self._sets, self._contents.values(), strict=True)
        known = [data for data, contents in sets if contents not in (None, UNKNOWN)]
        return probing.probe(self._trainer, known[0]) if known else None

    def save(self, history: History, stopped: bool, best: Best, is_summed: bool | None) -> None:
        find = partial(self._to_save, history, stopped, best, is_summed)
        write_checkpoint(self.path, self._model, self._contexts, find)

    def _to_save(
        self, history: History, stopped: bool, best: Best, is_summed: bool | None
    ) -> tuple[Tensors, Mapping[str, object]]:
        model, wording = self._model, identity.wording_of(self._trainer)
        (tensors, record), probe = contents(model, self._contexts), self._probe()
        best_tensors, best_entry = best.for_file()
        fit = {
            "plugins": identity.plugins_of(self._contexts),
            "contents": self._contents,
            "code": [self._code, identity.code_of(self._trainer, self._contexts)],
            "probe": probe,
            "wording": [self._wording, wording],
            "fixed": [self._fixed, probing.fixed_parts(model)],
            "others": self._others,
            "start": self._start,
            "now": self._settings(),
            "history": history,
            "summed": is_summed,
            "stopped": stopped,
            "best": best_entry,
        }
        return tensors | best_tensors, record | {"fit": fit}

    def resume(self, insist: bool) -> Resumed:
        """Loads the file, or else changes nothing."""
        with ExitStack() as files:
            read = partial(files.enter_context, opened(self.path))
            tensors, record = self._trainer.hp.on_leader(read)
            return self._resume_from(tensors, record, insist)

    def _resume_from(self, tensors: Tensors, record: Record, insist: bool) -> Resumed:
        last = keyfilter(lambda name: not name.startswith(BEST_PREFIX), tensors)
        kept = vars(self._model).get(KEPT_BY_LOAD, ())
        record = record.copy()
        record["others"] = keyfilter(lambda path: path not in kept, record.get("others", {}))
        if (fit := record.get("fit")) is None:
            if not insist:
                raise self._refusal("was not written by `fit`")
            restore(
                last,
                record,
                self._model,
                self._contexts,
                False,
                "model",
                partial(self._choose, {}),
            )
            return Resumed()
        is_older = "probe" not in fit
        scored = self._outlined_differences(fit) if is_older else self._data_differences(fit)
        if is_older:
            fit = fit | self._described_anew(fit)
        changed = self._changed_by(fit)
        if not insist:
            compare = partial(Outlying(self._model).changed_globals, record.get("globals", {}))
            names = self._trainer.hp.on_leader(partial(compare, tensors, strict=True))
            self._require_none(scored + self._differences(fit) + [f"`{name}`" for name in names])
            self._require_comparable(fit, changed, is_older)
        changed = {k: v for k, v in changed.items() if not (is_described(v) or k.endswith("/seed"))}
        # A new group could not be taken back, and no group bears on a probe.
        groups = {key: changed.pop(key) for key in [*changed] if key not in self._start}

        is_same_data = not scored and UNKNOWN not in self._contents.values()
        # Without the plugin that chose it, nothing would challenge that run's best.
        keeps_best = set(chain(*fit["plugins"])) <= set(chain(*identity.plugins_of(self._contexts)))
        best = Best.from_file(tensors, fit.get("best") if keeps_best else None)

        def load(scored: list[str], journal: Journal) -> list[str]:
            strict: Any = "model" if insist else True
            choose = partial(self._choose, fit.get("others", {}) if is_same_data else {})
            settings = identity.settings_of(self._model, self._contexts)
            self._note_what_probes_change(journal)
            planned(last, record, self._model, self._contexts, False, strict, choose)(journal)
            for key, value in changed.items():
                journal.note(self._assign, key, settings[key])
                self._assign(key, value)
            if fit.get("probe") and not scored:
                scored = self._trainer.hp.on_leader(lambda: self._probed_differences(fit))
            self._require_none([] if insist else scored)
            if not insist:
                self._require_tried(fit)
            return scored

        change = partial(all_or_nothing, partial(load, scored))
        scored = between_steps(self._model, self._contexts, change)
        for key, value in groups.items():
            self._assign(key, value)
        self._others |= keyfilter(lambda path: path not in kept, fit.get("others", {}))
        if self._wording in fit.get("wording", ()):
            self._wording = fit["wording"][0]
        if self._start == fit["now"]:
            self._start = fit["start"]
            self._fixed = fit.get("fixed", [self._fixed])[0]
        return Resumed(
            History(fit["history"]),
            fit["stopped"] and not insist,
            best,
            None if scored else fit.get("summed", False),
            not scored,
        )

    def _choose(self, first: dict[str, int], disputed: list[str]) -> list[str]:
        """Where the model has what that run had at `first`, it was the run that changed it."""

        def require_undisputed() -> None:
            if paths := [p for p in disputed if p not in first or first[p] != self._others.get(p)]:
                raise CheckpointError(
                    f"{dispute_over(paths)} Nothing was loaded from {self.path}. Before `fit`, call "
                    f"`load(path, model, replace={disputed!r})` to go on with the checkpoint's, or "
                    "name in `keep=` those that are to stay the model's own. If it is random, "
                    "draw it from a seed."
                )

        self._trainer.hp.on_leader(require_undisputed)
        return disputed if self._trainer.hp.is_leader else []  # Another rank's may be its shard.

    def _note_what_probes_change(self, journal: Journal) -> None:
        """Its calls of `forward` may assign attributes and variables, and use unused `State`."""
        model = self._model

        def forget_new_state(attributes: dict[str, Any], before: set[str]) -> None:
            for name in attributes.keys() - before:
                if isinstance(attributes[name], Cell):
                    del attributes[name]

        for each in (*model.weights().values(), *self._contexts):
            journal.note(forget_new_state, vars(each), set(vars(each)))
        journal.note(attributes_kept([model, *model.models().values()]))
        journal.note(write_variables, model, *read_variables(model), self._contexts[0], Journal())

    def _refusal(self, reason: str) -> CheckpointError:
        return CheckpointError(
            f"{self.path} {reason}. Pass `resume=True` to go on from it anyway, "
            "or `resume=False` to start again and overwrite it."
        )

    def _require_none(self, differences: list[str]) -> None:
        if differences:
            raise self._refusal(f"is of a run that differs in {', '.join(differences)}")

    def _require_comparable(
        self, fit: dict[str, Any], changed: dict[str, Any], is_older: bool
    ) -> None:
        for key in changed:
            if is_described(changed[key]):
                raise CheckpointError(
                    f"That run gave `{key.removeprefix('0/')}` a value that a checkpoint cannot "
                    "hold. Assign it again, and pass `resume=True`."
                )
        if is_older:
            return
        reasons = [
            f"{name} has a `transform` that holds something which cannot be compared"
            if extras_of(data).transform is not None and self._contents[name] == UNKNOWN
            else f"{name} is or was a loader, which cannot be compared without disturbing it"
            for name, data in zip(_SETS, self._sets, strict=True)
            if UNKNOWN in (self._contents[name], fit["contents"][name])
        ]
        reasons += [
            f"the value of `{key.removeprefix('0/')}` cannot be compared"
            for key, value in self._start.items()
            if is_described(value, UNKNOWN)
        ]
        if not (reasons or fit["probe"]):
            reasons = ["its model and loss could not be run outside `step`, to be compared"]
        if reasons:
            raise self._refusal(f"may be of another run: {reasons[0]}")

    def _require_tried(self, fit: dict[str, Any]) -> None:
        """Other code that agrees on the rows of a probe may differ on the rest."""
        if self._wording in fit.get("wording", [self._wording]):
            return
        data, validation = self._sets
        if validation is not None or not probing.tries_every_row(data):
            raise self._refusal(
                "may be of another run: the code of the model, the loss or a metric has changed, "
                "or a number that it reads, and their results were compared on only some rows"
            )

    def _data_differences(self, fit: dict[str, Any]) -> list[str]:
        pairs = ((name, {self._contents[name], fit["contents"][name]}) for name in _SETS)
        return [name for name, two in pairs if len(two) > 1 and (None in two or UNKNOWN not in two)]

    def _probed_differences(self, fit: dict[str, Any]) -> list[str]:
        now = self._probe()
        return probing.differences(fit["probe"], now) if now else ["the model or the loss"]

    def _outlined_differences(self, fit: dict[str, Any]) -> list[str]:
        """A file that records no behaviour has the loss's name, and an outline of the data."""
        data, loss = list(identity.outlines_of(*self._sets)), plain_by_name(self._trainer.loss)
        return ["the data"] * (fit["data"] != data) + ["the loss"] * (fit["loss"] != loss)

    def _described_anew(self, fit: dict[str, Any]) -> dict[str, Any]:
        """Such a file's settings, taking a value of the same name for the same value.

        It has none for the parts that the model reaches only through functions and objects.
        """
        named = self._settings(plain_by_name)
        of_parts = ("/trainable", "/training")
        unseen = keyfilter(lambda k: k.endswith(of_parts) and k not in fit["start"], self._start)
        return {
            when: unseen
            | {k: self._start[k] if k in named and named[k] == v else v for k, v in then.items()}
            for when, then in (("start", fit["start"]), ("now", fit["now"]))
        }

    def _differences(self, fit: dict[str, Any]) -> list[str]:
        """The same objects may be fitted on, as the last `fit` left them."""
        found = []
        if fit["plugins"] != identity.plugins_of(self._contexts):
            found = ["the plugins"]
        elif codes := fit.get("code"):
            names = self._code | codes[0]
            found = [n for n in names if all(self._code.get(n) != code.get(n) for code in codes)]
        found += [
            name
            for name, now in self._fixed.items()
            if (thens := [each[name] for each in fit.get("fixed", ()) if name in each])
            and not any(probing.are_alike(then, now) for then in thens)
        ]
        if self._start not in (fit["start"], fit["now"]):
            then, now = fit["start"], self._start
            keys = [key for key in now | then if now.get(key) != then.get(key)]
            for key in keys[:_SETTINGS_SHOWN]:
                values = f" (then {then.get(key)!r}, now {now.get(key)!r})"
                is_shown = not is_described([then.get(key), now.get(key)])
                found.append(f"`{key.removeprefix('0/')}`{values * is_shown}")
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
