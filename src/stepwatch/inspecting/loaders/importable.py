"""Whether a fresh worker could load a dataset."""

import functools
import importlib
import os
import pickle
import sys
from multiprocessing.connection import Connection
from types import FunctionType
from typing import Any

# These take seconds to import, and their names are sound.
LIBRARIES = {"torch", "numpy", *sys.stdlib_module_names}
WAY_OUT = (
    "Define it at the top level of a .py file and import it from there (in a notebook, "
    "%%writefile makes one). Or sweep workers=[0] alone, or on Linux pass "
    "multiprocessing_context='fork'."
)


def check_importable(things: object, context: Any) -> None:
    """Raise unless a child process can import `things`. A DataLoader might hang instead."""
    method = context.get_start_method()
    if method == "fork":
        return
    with open(os.devnull, "wb") as nowhere:
        finder = _NameFinder(nowhere)
        try:
            finder.dump(things)
        except (TypeError, RuntimeError, pickle.PicklingError) as error:
            raise ValueError(
                f"Workers that start by {method} get the dataset by pickling, which failed: "
                f"{error}. Open files and connections in __getitem__, and not in __init__."
            ) from None
    ours, theirs = context.Pipe(duplex=False)
    child = context.Process(target=_first_missing, args=(list(finder.names), theirs), daemon=True)
    child.start()
    try:
        theirs.close()
        missing = ours.recv()
    except EOFError:
        raise RuntimeError(
            f"A worker that starts by {method} runs the main script again, and died doing so. Put "
            'the script\'s work under `if __name__ == "__main__":`, in a file that exists.'
        ) from None
    finally:
        ours.close()
        child.terminate()
        child.join()
    if missing:
        module, name = missing
        if "<" in name:
            module = "a lambda or a function's body"
        elif module == "__main__":
            module = "a notebook, a prompt or a main block"
        raise ValueError(
            f"Workers that start by {method} cannot import {name}, which comes from {module}. "
            f"{WAY_OUT}"
        )


class _NameFinder(pickle.Pickler):
    """Lists the classes and functions that a pickle would refer to by name."""

    def __init__(self, file: Any) -> None:
        super().__init__(file)
        self.names: dict[tuple[str, str], None] = {}

    def reducer_override(self, thing: Any) -> Any:
        if thing is tuple:  # the stand-in, below, for whatever need not be pickled
            return NotImplemented
        if isinstance(thing, type | FunctionType):
            if str(thing.__module__).split(".")[0] not in LIBRARIES or "<" in thing.__qualname__:
                self.names[thing.__module__, thing.__qualname__] = None
            return tuple, ()
        is_data = type(thing).__name__ in ("Tensor", "ndarray", "memmap")
        # Shared values and locks can be pickled only while a child starts.
        is_data |= type(thing).__module__.startswith("multiprocessing.")
        return (tuple, ()) if is_data else NotImplemented


def _first_missing(names: list[tuple[str, str]], answer: Connection) -> None:
    for module, name in names:
        try:
            functools.reduce(getattr, name.split("."), importlib.import_module(module))
        except (ImportError, AttributeError):
            answer.send((module, name))
            return
    answer.send(None)
