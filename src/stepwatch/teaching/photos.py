"""A dataset of real JPEG files: handwritten digits, painted on crops of two photographs.

The dataset lives in the package so that a spawned worker can import it.
"""

import os
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn
from torch.utils.data import Dataset

from stepwatch.teaching.models import small_cnn

SIDE, HELD_OUT = 256, 360


def load(path: Path) -> Tensor:
    """Return the image at the model's size, from 0 to 1, and rotated by up to 10 degrees."""
    image = Image.open(path).convert("RGB")
    angle = 20 * torch.rand(()).item() - 10
    image = image.rotate(angle, Image.Resampling.BILINEAR)
    image = image.resize((32, 32))
    return torch.tensor(np.array(image)).permute(2, 0, 1) / 255


def load_small(path: Path) -> Tensor:
    """Return the image at the model's size, as bytes and with no augmentation."""
    image = Image.open(path).convert("RGB").resize((32, 32))
    return torch.tensor(np.array(image)).permute(2, 0, 1)


def rotated(images: Tensor) -> Tensor:
    """Rotate each image of a batch by a random angle of up to 10 degrees, as `load` does."""
    angles = (20 * torch.rand(len(images), device=images.device) - 10).deg2rad()
    cos, sin, zero = angles.cos(), angles.sin(), 0 * angles
    turns = torch.stack([cos, -sin, zero, sin, cos, zero], 1).view(-1, 2, 3)
    grid = F.affine_grid(turns, list(images.shape), align_corners=False)
    return F.grid_sample(images, grid, align_corners=False)


@dataclass(frozen=True, repr=False)
class Photos(Dataset[tuple[Tensor, int]]):
    paths: Sequence[Path]
    labels: Sequence[int]
    load: Callable[[Path], Tensor] = load

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        return self.load(self.paths[index]), self.labels[index]

    def loaded_by(self, load: Callable[[Path], Tensor]) -> "Photos":
        return replace(self, load=load)

    def first(self, count: int) -> "Photos":
        return replace(self, paths=self.paths[:count], labels=self.labels[:count])

    def in_memory(self) -> tuple[Tensor, Tensor]:
        return torch.stack([load_small(path) for path in self.paths]), torch.tensor(self.labels)


def on_disk(folder: Path | None = None) -> tuple[Photos, Photos]:
    """Return the training and the held-out photos. Missing files (25 MB in all) are written."""
    from sklearn.datasets import load_digits, load_sample_images

    owner = os.getuid() if hasattr(os, "getuid") else 0  # Windows has a folder for each user.
    folder = folder or Path(tempfile.gettempdir()) / f"stepwatch-photos-{owner}"
    folder.mkdir(mode=0o700, exist_ok=True)
    digits, scenes = load_digits(), load_sample_images().images
    order = np.random.default_rng(0).permutation(len(digits.target))
    paths = [folder / f"{number}.jpg" for number in order]
    for number, path in zip(order, paths, strict=True):
        if not path.exists():
            unfinished = path.with_suffix(f".{os.getpid()}")
            _paint(digits.images[number], scenes, number).save(unfinished, "JPEG", quality=85)
            unfinished.replace(path)
    labels = digits.target[order].tolist()
    return Photos(paths[HELD_OUT:], labels[HELD_OUT:]), Photos(paths[:HELD_OUT], labels[:HELD_OUT])


def classifier() -> nn.Sequential:
    return small_cnn(channels=3, side=32)


def _paint(digit: np.ndarray, scenes: Sequence[np.ndarray], seed: int) -> Image.Image:
    random = np.random.default_rng(seed)
    scene = scenes[int(random.integers(len(scenes)))]
    top, left = random.integers(np.array(scene.shape[:2]) - SIDE)
    image = Image.fromarray(scene[top : top + SIDE, left : left + SIDE] // 2)
    ink = Image.fromarray((digit * 255 / 16).astype(np.uint8)).resize((SIDE * 3 // 4,) * 2)
    image.paste("white", (SIDE // 8, SIDE // 8), ink)
    return image
