# @package _global_
defaults:
  - override /hydra/launcher: submitit_local

hydra:
  sweeper:
    # The local launcher would start every job at once, and they would time each other.
    max_batch_size: 1
