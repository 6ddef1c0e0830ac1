"""Running a notebook at full size, in a fresh kernel of this Python."""

import os
import re
import time
from pathlib import Path
from typing import Any

from jupyter_client.kernelspec import KernelSpecManager
from jupyter_client.manager import AsyncKernelManager
from nbclient import NotebookClient
from nbclient.exceptions import CellExecutionError, DeadKernelError

from book._tools.checkout import BookError, commit_of
from book._tools.evidence import first_cell
from book._tools.evidence.notebook import ORIGIN, Notebook
from stepwatch.teaching.chapter import QUICK_VARIABLE, SIZE_VARIABLE

# A cell that takes this long is named in the log, so that a slow chapter does not look hung.
SLOW_CELL_SECONDS = 10


def execute(path: Path, seconds: float) -> Notebook:
    """Run a notebook, and return it with fresh outputs. The file is not touched."""
    notebook = Notebook.read(path)
    notebook.note(ORIGIN, by="recorder", **commit_of(path.parents[1]))
    deadline = time.monotonic() + seconds
    # With no folders to search, a user's own "python3" kernel cannot take this Python's place.
    manager = AsyncKernelManager(kernel_spec_manager=KernelSpecManager(kernel_dirs=[]))
    client = NotebookClient(
        notebook.node,
        km=manager,
        record_timing=False,
        coalesce_streams=True,
        shutdown_kernel="immediate",
        timeout_func=lambda cell: max(1, round(deadline - time.monotonic())),
        # What native libraries log belongs in the terminal, not in the book.
        extra_arguments=["--IPKernelApp.capture_fd_output=False", "--log-level=ERROR"],
        resources={"metadata": {"path": str(path.parent)}},
    )
    unset = [QUICK_VARIABLE, "MPLBACKEND"]
    if os.environ.get(SIZE_VARIABLE, "").strip().lower() == "quick":
        unset.append(SIZE_VARIABLE)
    environment = {name: value for name, value in os.environ.items() if name not in unset}
    running = "its start"
    # Cell by cell, because client.execute() catches Ctrl-C and reports it as a dead kernel.
    try:
        with client.setup_kernel(env=environment, cleanup_kc=True):
            for index, cell in enumerate(notebook.node.cells):
                if first_cell.is_first_cell(cell):
                    continue  # Recording should never install anything.
                running, start = f"the cell {cell.id}", time.monotonic()
                client.execute_cell(cell, index, client.code_cells_executed + 1)
                took = time.monotonic() - start
                if took > SLOW_CELL_SECONDS:
                    print(f"  {running} took {took:.0f} s", flush=True)
    except CellExecutionError as error:
        raise BookError(re.sub(r"\x1b\[[\d;]*m", "", str(error))) from None
    except DeadKernelError:
        raise BookError(f"Its kernel died in {running}. It may have run out of memory.") from None
    except TimeoutError:
        raise BookError(f"It ran for more than {seconds:.0f} s, and was in {running}.") from None
    except KeyboardInterrupt:
        print(f"  stopped in {running}", flush=True)
        raise
    for cell in notebook.code_cells:
        cell.outputs = [output for output in cell.outputs if not _is_cleared_progress(output)]
    notebook.stamp()
    return notebook


def _is_cleared_progress(output: Any) -> bool:
    return output.output_type == "display_data" and not any(output.data.values())
