"""The download and compile caches, which a trial fills for real."""

import contextlib
import getpass
import os
import tempfile
from pathlib import Path

VARIABLES = (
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


def general_cache(start_folder: str) -> str | None:
    """~/.cache. Any program may keep things there, checkpoints too, so it may only gain files."""
    return None if _holds_work(_cache_home(), start_folder) else _cache_home()


def named_caches(start_folder: str) -> list[str]:
    """The folders that belong to one library's cache, by the environment as it is now."""

    def real(folder: str) -> str:
        return os.path.realpath(Path(start_folder, os.path.expanduser(folder)))

    hugging_face = real(os.environ.get("HF_HOME") or f"{_cache_home()}/huggingface")
    torch = os.environ.get("TORCH_HOME") or f"{_cache_home()}/torch"
    folders = [f"{hugging_face}/hub", f"{hugging_face}/xet", f"{torch}/hub"]
    if not _holds_work(hugging_face, start_folder):  # A project has folders of these names too.
        folders += [f"{hugging_face}/{name}" for name in ("datasets", "modules", "assets")]
    folders += [f"{_cache_home()}/torch/kernels", f"{_cache_home()}/torch_extensions"]
    folders += ["~/.triton", "~/.nv", *filter(None, map(os.environ.get, VARIABLES))]
    with contextlib.suppress(KeyError, OSError):  # The user has no name in this container.
        folders.append(f"{tempfile.gettempdir()}/torchinductor_{getpass.getuser()}")
    return [folder for folder in map(real, folders) if not _holds_work(folder, start_folder)]


def _cache_home() -> str:
    return os.path.realpath(os.path.expanduser(os.environ.get("XDG_CACHE_HOME") or "~/.cache"))


def _holds_work(folder: str, start_folder: str) -> bool:
    """Whether the project, the home or the temporary folder is inside it. Then it is no cache."""
    places = start_folder, os.path.expanduser("~"), tempfile.gettempdir()
    return any(Path(place).resolve().is_relative_to(folder) for place in places)
