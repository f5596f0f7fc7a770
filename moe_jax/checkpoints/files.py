"""A checkpoint's files, in a folder or on the Hugging Face Hub."""

import dataclasses
import json
import os
from pathlib import Path, PureWindowsPath
from typing import Any, Protocol

import huggingface_hub
from huggingface_hub import errors as hub_errors

CONFIG = "config.json"


class Files(Protocol):
    def path(self, name: str) -> Path:
        """Where the file lies, fetched if need be. Raises FileNotFoundError if there is none."""


@dataclasses.dataclass(frozen=True)
class Folder:
    root: Path

    def path(self, name: str) -> Path:
        if not (self.root / name).is_file():
            raise FileNotFoundError(f"{self.root} has no file {name}.")
        return self.root / name


@dataclasses.dataclass(frozen=True)
class HubModel:
    repo_id: str
    revision: str | None = None

    def path(self, name: str) -> Path:
        try:
            return Path(huggingface_hub.hf_hub_download(self.repo_id, name, revision=self.revision))
        except hub_errors.EntryNotFoundError as error:
            raise FileNotFoundError(f"Could not get {name} of {self.repo_id}: {error}") from error


def open_files(folder_or_hub_id: str | os.PathLike[str], revision: str | None = None) -> Files:
    """A folder if one of that name exists, and otherwise the Hub's model of that name."""
    name = os.fspath(folder_or_hub_id)
    path = Path(os.path.expanduser(name))  # noqa: PTH111  Path's own raises on an unknown user.
    if path.is_dir():
        if revision is not None:
            raise ValueError(f"revision={revision!r} is for a Hub id, but {name} is a folder.")
        return Folder(path)
    if path.exists():
        raise NotADirectoryError(f"{name} is a file; give the folder that holds {CONFIG}.")
    if not isinstance(folder_or_hub_id, str):
        raise FileNotFoundError(f"There is no folder {name}.")
    try:
        config = HubModel(name, revision).path(CONFIG)
    except hub_errors.HFValidationError:
        raise FileNotFoundError(
            f"There is no folder {name}, nor is that a Hub id of the form 'owner/model'."
        ) from None
    except hub_errors.RevisionNotFoundError as error:
        raise FileNotFoundError(f"The Hub's {name} has no revision {revision!r}.") from error
    except OSError as error:
        raise FileNotFoundError(
            f"There is no folder {name}, and the Hub gave no model of that name. {error}"
        ) from error
    # The cache names a snapshot after its commit. Pinning it keeps all files of one version.
    return HubModel(name, revision=config.parent.name)


def stays_inside(name: str) -> bool:
    """Whether a file name from a checkpoint keeps to its folder, on any operating system.

    Only the name is judged: the Hub's cache is made of links that lead out of the folder.
    """
    path = PureWindowsPath(name)
    return bool(path.parts) and not path.anchor and ".." not in path.parts


def read_json_object(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}.") from error
    if not isinstance(content, dict):
        raise ValueError(f"{path} holds a {type(content).__name__}; it must be a JSON object.")
    return content
