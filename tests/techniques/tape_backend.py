import contextlib

from book._tools.cells import load_cells

cells = load_cells("08", "replay-tape")


class TapeBackend:
    """Lets `graph_step` run on the replay tape."""

    def aside(self):
        return contextlib.nullcontext()

    def capture(self, run, generators):
        tape = cells.Tape()
        with cells.recording(tape, generators):
            outputs = run()
        return tape.replay, outputs
