# @package _global_
# Run it once for each count, with hydra.launcher.tasks_per_node=N.
data: memory

hydra:
  job:
    name: packing
