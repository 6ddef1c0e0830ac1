"""Keeping a trial from changing the user's files.

Linux passes each of the trial's system calls that names a file to the supervising process
(`kernel`). That process answers (`answers`) from a private view of the file system (`view`), in
which the trial's changes exist (`changes`). `sandbox` sets all of this up, and takes it down.
"""
