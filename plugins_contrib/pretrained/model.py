"""What all pretrained models have in common."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any, Literal, NamedTuple, get_args

import numpy as np

from dlplugins import Models, nn, save_tensors
from plugins_contrib.pretrained.folders import CONFIG, WEIGHTS, Folder
from plugins_contrib.pretrained.tensors import Layout, Shapes, shapes_of, tensors_of

Head = Literal["none", "sequence", "token", "masked-word", "next-word", "image"]
HEADS: tuple[Head, ...] = get_args(Head)


class Request(NamedTuple):
    """Where the user's model is to differ from the file's."""

    classes: int | None
    head: Head | None
    dropout: float | None


class Recipe(NamedTuple):
    build: Callable[[Models], "PretrainedModel"]
    layout: Layout
    config: Mapping[str, Any]
    """As it will be saved."""
    is_head_new: bool
    """Whether the file's head, if any, is left out."""


def blank(rng: object, shape: tuple[int, ...], fans: object) -> np.ndarray:
    """An initialiser for a weight that is about to be loaded."""
    return np.zeros(shape, np.float32)


@dataclass
class _Origin:
    layout: Layout
    shapes: Shapes
    spare: Mapping[str, np.ndarray]
    files: Mapping[str, Mapping[str, Any]]
    folder: Folder


class PretrainedModel(nn.Model):
    def remember(
        self,
        layout: Layout,
        spare: Mapping[str, np.ndarray],
        files: Mapping[str, Mapping[str, Any]],
        folder: Folder,
    ) -> None:
        """Keeps what `save_pretrained` needs besides the weights."""
        self._origin = _Origin(layout, shapes_of(self, layout), spare, files, folder)

    @property
    def config(self) -> Mapping[str, Any]:
        """Its config.json, which has the names of its classes, for one."""
        return self._origin.files[CONFIG]

    def save_pretrained(self, folder: str | PathLike[str]) -> None:
        """Writes a folder that its library loads. Adapters are merged in the file, and not here."""
        origin = self._origin
        tensors = tensors_of(self, origin.layout, origin.shapes, origin.spare)
        texts = {name: json.dumps(x, indent=2) + "\n" for name, x in origin.files.items()}
        path = Path(folder).expanduser()
        path.mkdir(parents=True, exist_ok=True)
        for name in (WEIGHTS, *texts):
            if (path / name).is_symlink():  # It may lead into the hub's cache.
                (path / name).unlink()
        save_tensors(path / WEIGHTS, tensors, {"format": "pt"})
        for name, text in texts.items():
            (path / name).write_text(text)
        origin.folder.copy_preprocessing(path)
