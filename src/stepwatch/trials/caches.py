"""The download and compile caches, which a trial fills for real."""

import contextlib
import getpass
import os
import tempfile
from pathlib import Path

HUGGING_FACE_FOLDERS = ("hub", "datasets", "xet", "modules", "assets")
CACHE_VARIABLES = (
    "HF_HUB_CACHE",
    "HUGGINGFACE_HUB_CACHE",
    "TRANSFORMERS_CACHE",
    "HF_DATASETS_CACHE",
    "HF_XET_CACHE",
    "TORCHINDUCTOR_CACHE_DIR",
    "TORCH_EXTENSIONS_DIR",
    "TRITON_CACHE_DIR",
    "CUDA_CACHE_PATH",
)


def own_caches(start_folder: str) -> list[str]:
    """The libraries' default caches, which hold nothing else, so a trial may change them freely."""
    home = _cache_home()
    folders = [f"{home}/huggingface/{name}" for name in HUGGING_FACE_FOLDERS]
    folders += [f"{home}/torch/hub", f"{home}/torch/kernels", f"{home}/torch_extensions"]
    folders += ["~/.triton", "~/.nv"]
    with contextlib.suppress(KeyError, OSError):  # The user has no name in this container.
        folders.append(f"{tempfile.gettempdir()}/torchinductor_{getpass.getuser()}")
    return _caches_among(folders, start_folder)


def shared_caches(start_folder: str) -> list[str]:
    """The caches that may hold the user's work too, so a trial may only add files to them."""
    folders = [_cache_home(), *filter(None, map(os.environ.get, CACHE_VARIABLES))]
    if hugging_face := os.environ.get("HF_HOME"):
        folders += [f"{hugging_face}/{name}" for name in HUGGING_FACE_FOLDERS]
    if torch := os.environ.get("TORCH_HOME"):
        folders.append(f"{torch}/hub")
    return _caches_among(folders, start_folder)


def _caches_among(folders: list[str], start_folder: str) -> list[str]:
    """Resolve the folders, and drop any that contains the project, home or temporary folder."""
    paths = [os.path.realpath(Path(start_folder, os.path.expanduser(each))) for each in folders]
    places = start_folder, os.path.expanduser("~"), tempfile.gettempdir()
    work = [Path(place).resolve() for place in places]
    return [path for path in paths if not any(place.is_relative_to(path) for place in work)]


def _cache_home() -> str:
    return os.path.realpath(os.path.expanduser(os.environ.get("XDG_CACHE_HOME") or "~/.cache"))
