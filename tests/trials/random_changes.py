"""A script that changes files at random from a seed, and prints all that it can see of them."""

import errno
import os
import random
import shutil
import stat
import sys
from pathlib import Path

NAMES = ["a", "b", "c", "link"]
rng = random.Random(int(sys.argv[1]))
root = os.getcwd()


def any_path():
    path = "/".join(rng.choices(NAMES, k=rng.choice([1, 1, 2, 2, 3])))
    return rng.choice([path, path, f"{root}/{path}", f"./{path}"])


def write(path, mode):
    with open(path, mode) as file:
        file.write(str(rng.random())[:6])


def through_descriptor(path):
    folder = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        names = sorted(os.listdir(folder))
        os.close(os.open("b", os.O_CREAT | os.O_WRONLY, 0o640, dir_fd=folder))
        return names, sorted(os.listdir(folder))
    finally:
        os.close(folder)


def dated(path):
    if os.path.isfile(path):
        os.utime(path, (5, 7))
        return os.path.getmtime(path)
    return None


def tree(folder):
    for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
        if entry.is_symlink():
            yield entry.path, os.readlink(entry.path)
        elif entry.is_dir():
            yield entry.path, "folder"
            yield from tree(entry.path)
        else:
            yield entry.path, Path(entry.path).read_text(), stat.S_IMODE(entry.stat().st_mode)


ACTIONS = {
    "write": lambda path: write(path, rng.choice(["w", "a", "x", "r+"])),
    "read": lambda path: Path(path).read_text(),
    "mkdir": os.mkdir,
    "makedirs": os.makedirs,
    "unlink": os.unlink,
    "rmdir": os.rmdir,
    "rmtree": shutil.rmtree,
    "rename": lambda path: os.rename(path, any_path()),
    "replace": lambda path: os.replace(rng.choice(NAMES), path),
    "symlink": lambda path: os.symlink(rng.choice([*NAMES, "a/b"]), path),
    "copy": lambda path: bool(shutil.copy2(any_path(), path)),
    "truncate": lambda path: os.truncate(path, 2),
    "chmod": lambda path: os.path.isfile(path) and os.chmod(path, 0o600),
    "utime": dated,
    "access": lambda path: (os.access(path, os.W_OK), os.path.lexists(path)),
    "realpath": lambda path: os.path.realpath(path, strict=True).removeprefix(root),
    "descriptor": through_descriptor,
}

for _ in range(400):
    name, path = rng.choice(list(ACTIONS)), any_path()
    try:
        outcome = ACTIONS[name](path)
    except OSError as error:
        # Where a rename is wrong in two ways, either error will do.
        outcome = "failed" if name in ("rename", "replace") else errno.errorcode.get(error.errno)
    print(name, path.replace(root, "ROOT"), outcome, list(tree(".")))
