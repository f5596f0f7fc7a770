"""A checkpoint's files, in a folder or on the Hugging Face Hub."""

import contextlib
import dataclasses
import os
import re
import warnings
from collections.abc import Iterator
from pathlib import Path, PureWindowsPath
from typing import Protocol

import huggingface_hub
from huggingface_hub import errors as hub_errors

from moe_jax.checkpoints.headers import Header, is_well_formed, read_header
from moe_jax.files import user_path

CONFIG = "config.json"


class Files(Protocol):
    """The methods raise FileNotFoundError only if the file is known not to exist."""

    def path(self, name: str) -> Path:
        """Where the file lies, fetched if need be."""

    def header(self, name: str) -> Header:
        """A safetensors file's header. The rest of the file is not fetched."""

    def names(self) -> list[str]:
        """Of all files, but for those in hidden folders such as .git."""


@dataclasses.dataclass(frozen=True)
class Folder:
    root: Path

    def path(self, name: str) -> Path:
        if not (self.root / name).is_file():
            raise FileNotFoundError(f"{self.root} has no file {name}.")
        return self.root / name

    def header(self, name: str) -> Header:
        return read_header(self.path(name))

    def names(self) -> list[str]:
        found = []
        for folder, inner, files in os.walk(self.root):
            inner[:] = [name for name in inner if not name.startswith(".")]
            found += [Path(folder, name) for name in files]
            for link in filter(Path.is_symlink, (Path(folder, name) for name in inner)):
                warnings.warn(f"{link} is a link to a folder, and is left out.", stacklevel=2)
        return sorted(path.relative_to(self.root).as_posix() for path in found if path.is_file())


@dataclasses.dataclass(frozen=True)
class HubModel:
    repo_id: str
    revision: str | None = None

    def path(self, name: str) -> Path:
        with self._fetching(name):
            return Path(huggingface_hub.hf_hub_download(self.repo_id, name, revision=self.revision))

    def header(self, name: str) -> Header:
        if isinstance(cached := self._cached(name), str):
            return read_header(Path(cached))
        bad = ValueError(f"{name} of {self.repo_id} is cut off or is not a safetensors file.")
        try:
            with self._fetching(name):
                found = huggingface_hub.parse_safetensors_file_metadata(
                    self.repo_id, name, revision=self.revision
                )
        # It takes the header's form on trust.
        except (hub_errors.SafetensorsParsingError, TypeError, AttributeError, RecursionError) as e:
            raise bad from e
        header = {tensor: vars(info) for tensor, info in found.tensors.items()}
        if not is_well_formed(header):
            raise bad
        return header

    def names(self) -> list[str]:
        try:
            with self._fetching("The list of files"):
                listed = huggingface_hub.list_repo_files(self.repo_id, revision=self.revision)
        except ConnectionError as error:
            warnings.warn(f"Only the files in the cache are used. {error}", stacklevel=2)
            return Folder(self.path(CONFIG).parent).names()
        if outside := [name for name in listed if not stays_inside(name)]:
            raise ValueError(f"{self.repo_id} lists {outside[0][:200]!r}, outside its folder.")
        return [name for name in listed if not re.search(r"(^|/)\.[^/]*/", name)]

    def _cached(self, name: str) -> object:
        """The file's path, a mark that the Hub has no such file, or None if it is not known."""
        return huggingface_hub.try_to_load_from_cache(self.repo_id, name, revision=self.revision)

    @contextlib.contextmanager
    def _fetching(self, name: str) -> Iterator[None]:
        """Tells what the Hub does not have from what it could not be asked for."""
        what = f"{name} of {self.repo_id} at revision {self.revision or 'main'!r}"
        try:
            yield
        except hub_errors.LocalEntryNotFoundError as error:
            if self._cached(name) is not None:
                raise FileNotFoundError(f"The Hub has no {what}.") from error
            raise _unreachable(what, error.__cause__ or error) from error
        except hub_errors.EntryNotFoundError as error:
            raise FileNotFoundError(f"The Hub has no {what}.") from error
        except hub_errors.RevisionNotFoundError as error:
            message = f"The Hub's {self.repo_id} has no revision {self.revision!r}."
            raise FileNotFoundError(message) from error
        except hub_errors.GatedRepoError as error:
            raise PermissionError(f"The Hub withholds {what}. {error}") from error
        except hub_errors.RepositoryNotFoundError as error:
            raise FileNotFoundError(str(error)) from error
        except (hub_errors.HTTPError, hub_errors.OfflineModeIsEnabled) as error:
            raise _unreachable(what, error) from error


def _unreachable(what: str, cause: BaseException) -> ConnectionError:
    return ConnectionError(
        f"{what} is not in the cache, and could not be fetched from the Hub. "
        f"{type(cause).__name__}: {cause}"
    )


def open_files(
    folder_or_hub_id: str | os.PathLike[str], revision: str | None = None, marker: str = CONFIG
) -> Files:
    """A folder if one of that name exists, and otherwise the Hub's model, which has `marker`."""
    name = os.fspath(folder_or_hub_id)
    path = user_path(name)
    if path.is_dir():
        if revision is not None:
            raise ValueError(f"revision={revision!r} is for a Hub id, but {name} is a folder.")
        return Folder(path)
    if path.exists():
        raise NotADirectoryError(f"{name} is a file; give the folder that holds {marker}.")
    if not isinstance(folder_or_hub_id, str):
        raise FileNotFoundError(f"There is no folder {name}.")
    try:
        config = HubModel(name, revision).path(marker)
    except hub_errors.HFValidationError:
        raise FileNotFoundError(
            f"There is no folder {name}, nor is that a Hub id of the form 'owner/model'."
        ) from None
    except (ConnectionError, PermissionError) as error:
        raise type(error)(f"There is no folder {name}. {error}") from error
    except OSError as error:
        if error.errno:  # The disk's fault, and not the Hub's answer.
            raise
        raise FileNotFoundError(
            f"There is no folder {name}, and the Hub gave no such model. {error}"
        ) from error
    # The cache names a snapshot after its commit. Pinning it keeps all files of one version.
    return HubModel(name, revision=config.parent.name)


def stays_inside(name: str) -> bool:
    """Whether a file name from a checkpoint keeps to its folder, on any operating system.

    Only the name is judged: the Hub's cache is made of links that lead out of the folder.
    """
    path = PureWindowsPath(name)
    return bool(path.parts) and not path.anchor and ".." not in path.parts
