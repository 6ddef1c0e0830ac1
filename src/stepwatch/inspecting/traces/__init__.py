"""Reading what torch.profiler records. Nothing here imports torch, so the command starts fast.

A file's bytes (`files`) are decoded (`chrome_json`) and sorted by kind (`events`). `causes`
explains each moment, `reader` adds the moments up into a `result`, and `timeline` draws them.
"""
