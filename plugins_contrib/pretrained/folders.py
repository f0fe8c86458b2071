"""Finds a model's files, on this machine or on the hub."""

import json
from os import PathLike
from pathlib import Path
from typing import Any

from dlplugins import ArgumentError, CheckpointError, import_extra

CONFIG, GENERATION_CONFIG = "config.json", "generation_config.json"
WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"


class Folder:
    """From the hub, weights are fetched only when they are asked for, after the config is accepted."""

    def __init__(self, name: str | PathLike[str], revision: str | None) -> None:
        self.name, self.path = str(name), Path(name).expanduser()
        self._is_local = bool(self.name) and self.path.is_dir()
        if self._is_local and revision is not None:
            raise ArgumentError(f"{self.name} is a folder, which has no `revision`.")
        if not self._is_local:
            if self.path.is_file():
                raise CheckpointError(
                    f"{self.name} is a file. Name the folder that holds {CONFIG}."
                )
            if not isinstance(name, str) or name.startswith((".", "/", "~")):
                raise CheckpointError(f"There is no folder {self.name}.")
            self.path = self._download([CONFIG], revision)

    def config(self) -> dict[str, Any]:
        if not (self.path / CONFIG).is_file():
            raise CheckpointError(f"{self.name} has no {CONFIG}, so its architecture is unknown.")
        return _read_json(self.path / CONFIG)

    def weights(self) -> Path:
        if not self._is_local:  # A snapshot's folder is named by its commit.
            self._download([GENERATION_CONFIG, WEIGHTS, INDEX], self.path.name)
            if not (self.path / WEIGHTS).is_file():
                self._download(["model-*.safetensors"], self.path.name)
        for name in (WEIGHTS, INDEX):
            if (self.path / name).is_file():
                return self.path / name
        raise CheckpointError(
            f"{self.name} has no {WEIGHTS} or {INDEX}. A pickle such as pytorch_model.bin can run "
            "code, and is never read. Convert it with `save_pretrained` in Transformers."
        )

    def generation_config(self) -> dict[str, Any]:
        path = self.path / GENERATION_CONFIG
        return _read_json(path) if path.is_file() else {}

    def _download(self, patterns: list[str], revision: str | None) -> Path:
        hub = import_extra("huggingface_hub", f"Downloading {self.name}, which is not a folder,")
        try:
            return Path(
                hub.snapshot_download(self.name, revision=revision, allow_patterns=patterns)
            )
        except hub.errors.LocalEntryNotFoundError as error:
            cause = "the hub cannot be reached over the network, and it is not in the cache"
            raise self._failure(cause, error) from error
        except (hub.errors.HfHubHTTPError, hub.errors.HFValidationError) as error:
            what = "model" if revision is None else f"model with the revision {revision!r}"
            raise self._failure(f"the hub has no such {what}, or refuses it", error) from error

    def _failure(self, cause: str, error: Exception) -> CheckpointError:
        return CheckpointError(f"{self.name!r} is not a folder, and {cause}.\n{error}")


def _read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{path} is truncated or damaged: it is not JSON. {error}") from None
    if not isinstance(content, dict):
        raise CheckpointError(f"{path} is damaged: it is not a JSON object.")
    return content
