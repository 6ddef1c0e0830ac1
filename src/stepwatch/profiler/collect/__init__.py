"""What runs inside the process of the user. It records, and judges nothing.

Nothing here imports torch or NumPy before the script does. Both read their settings, such as
OMP_NUM_THREADS, on import, and a script may set those first.
"""
