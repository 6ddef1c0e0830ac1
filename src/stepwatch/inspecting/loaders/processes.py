"""Whether a fresh worker could load a dataset, and tidying up after multiprocessing."""

import contextlib
import functools
import gc
import importlib
import multiprocessing
import os
import pickle
import sys
import threading
import traceback
from collections.abc import Iterator
from multiprocessing import forkserver, resource_tracker
from multiprocessing.connection import Connection
from types import FunctionType
from typing import Any

FEEDER_SECONDS = 5
WAY_OUT = (
    "Define it at the top level of a .py file and import it from there (in a notebook, "
    "%%writefile makes one). Or sweep workers=[0] alone, or on Linux pass "
    "multiprocessing_context='fork'."
)


def check_importable(things: object, context: Any) -> None:
    """Ask a real child, since a DataLoader whose worker cannot unpickle may hang without a word."""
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
        home = "a notebook, a prompt or a main block" if module == "__main__" else module
        home = "a lambda or a function's body" if "<" in name else home
        raise ValueError(
            f"Workers that start by {method} cannot import {name}, which comes from {home}. "
            f"{WAY_OUT}"
        )


@contextlib.contextmanager
def no_helpers_left() -> Iterator[None]:
    """Stop the fork server and the resource tracker, if they were started inside."""
    helpers: dict[str, Any] = {
        "_forkserver_pid": forkserver._forkserver,
        "_pid": resource_tracker._resource_tracker,
    }
    absent = [helper for name, helper in helpers.items() if getattr(helper, name, 0) is None]
    children, method = (
        set(multiprocessing.active_children()),
        multiprocessing.get_start_method(True),
    )

    threads = set(threading.enumerate())

    def started() -> list[Any]:
        return [each for each in absent if any(getattr(each, name, None) for name in helpers)]

    try:
        yield
    except BaseException as error:
        if started():
            traceback.clear_frames(error.__traceback__)  # They hold the loader's queues.
        raise
    finally:
        multiprocessing.set_start_method(method, force=True)  # Spawning fixes it, if it was open.
        # Stopping a helper waits for every child that uses it, such as one that a dataset keeps.
        if started() and set(multiprocessing.active_children()) <= children:
            # A queue's thread ends in its own time. A semaphore that it freed later would start
            # the tracker again.
            for thread in set(threading.enumerate()) - threads:
                if thread.name == "QueueFeederThread":
                    thread.join(FEEDER_SECONDS)
            gc.collect()  # The queues' semaphores tell the tracker when they are freed.
            for helper in started():
                helper._stop()


class _NameFinder(pickle.Pickler):
    """Lists the classes and functions that a pickle would refer to by name."""

    def __init__(self, file: Any) -> None:
        super().__init__(file)
        self.names: dict[tuple[str, str], None] = {}

    def reducer_override(self, thing: Any) -> Any:
        if thing is tuple:
            return NotImplemented
        if isinstance(thing, type | FunctionType):
            # The libraries take seconds to import, and their names are sound.
            library = str(thing.__module__).split(".")[0] in (
                "torch",
                "numpy",
                *sys.stdlib_module_names,
            )
            if not library or "<" in thing.__qualname__:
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
