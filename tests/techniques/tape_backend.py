import contextlib

from stepwatch.teaching.replay_tape import Tape, recording


class TapeBackend:
    """Lets `graph_step` run on the replay tape."""

    def aside(self):
        return contextlib.nullcontext()

    def capture(self, run, generators):
        tape = Tape()
        with recording(tape, generators):
            outputs = run()
        return tape.replay, outputs
