"""Finds a model's files, on this machine or on the hub."""

import json
import shutil
from contextlib import suppress
from os import PathLike
from pathlib import Path
from typing import Any

from dlplugins import ArgumentError, CheckpointError, import_extra

CONFIG, GENERATION_CONFIG = "config.json", "generation_config.json"
WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
_OF_INPUTS = (
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.json", "vocab.txt", "merges.txt", "preprocessor_config.json"),
)
_POINTER = b"version https://git-lfs"


class Folder:
    """From the hub, each file is fetched when it is needed, and all are of one commit."""

    def __init__(self, name: str | PathLike[str], revision: str | None) -> None:
        self.name, self.path, self._revision = (
            str(name),
            Path(name).expanduser().absolute(),
            revision,
        )
        self._is_local = bool(self.name) and self.path.is_dir()
        if self._is_local and revision is not None:
            raise ArgumentError(f"{self.name} is a folder, which has no `revision`.")
        if self.path.is_file():
            raise CheckpointError(f"{self.name} is a file. Name the folder that holds {CONFIG}.")
        if not self._is_local and (not isinstance(name, str) or name.startswith((".", "/", "~"))):
            raise CheckpointError(f"There is no folder {self.name}.")
        self._is_offline = False

    def config(self) -> dict[str, Any]:
        if (path := self._file(CONFIG)) is None:
            raise self._lacks(f"{CONFIG}, so its architecture is unknown.")
        self._revision = path.parent.name  # The hub's cache names a folder by its commit.
        return _read_json(path)

    def weights(self) -> Path:
        if path := self._weights(WEIGHTS):
            return path
        if (path := self._file(INDEX)) is None:
            raise self._lacks(
                f"{WEIGHTS} or {INDEX}. A pickle such as pytorch_model.bin can run code, and is "
                "never read. Convert it with `save_pretrained` in Transformers."
            )
        shards = _read_json(path).get("weight_map")
        for shard in sorted(set(map(str, shards.values()))) if isinstance(shards, dict) else ():
            is_plain = shard.endswith(".safetensors") and shard == Path(shard).name
            if is_plain and not self._weights(shard):
                raise self._lacks(f"{shard}, which its index names.")
        return path

    def generation_config(self) -> dict[str, Any]:
        return _read_json(path) if (path := self._file(GENERATION_CONFIG)) else {}

    def copy_preprocessing(self, target: Path) -> None:
        """The files of its tokenizer or image processor, unless the target has its own."""
        if not any((target / name).exists() for name in _OF_INPUTS):
            for name in _OF_INPUTS:
                with suppress(CheckpointError):  # The model is whole without them.
                    if path := self._file(name):
                        shutil.copyfile(path, target / name)

    def _weights(self, name: str) -> Path | None:
        if path := self._file(name):
            with path.open("rb") as file:
                if file.read(len(_POINTER)) == _POINTER:
                    raise CheckpointError(f"{path} only points to its data. Run `git lfs pull`.")
        return path

    def _file(self, name: str) -> Path | None:
        if self._is_local:
            return self.path / name if (self.path / name).is_file() else None
        purpose = f"Downloading {self.name}, which is not a folder,"
        hub, errors = (import_extra(f"huggingface_hub{part}", purpose) for part in ("", ".errors"))
        try:
            return Path(hub.hf_hub_download(self.name, name, revision=self._revision))
        except errors.EntryNotFoundError as error:
            self._is_offline = isinstance(error, errors.LocalEntryNotFoundError)
            return None
        except (errors.HfHubHTTPError, errors.HFValidationError) as error:
            raise CheckpointError(
                f"{self.name!r} is not a folder, and the hub has no such model or revision, or "
                f"refuses it.\n{error}"
            ) from error

    def _lacks(self, what: str) -> CheckpointError:
        if self._is_offline:
            return CheckpointError(
                f"{self.name!r} is not a folder, is not in the cache, and cannot be downloaded: "
                "the hub is not reachable over the network, or `HF_HUB_OFFLINE` is set."
            )
        return CheckpointError(f"{self.name} has no {what}")


def _read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{path} is truncated or damaged: it is not JSON. {error}") from None
    if not isinstance(content, dict):
        raise CheckpointError(f"{path} is damaged: it is not a JSON object.")
    return content
