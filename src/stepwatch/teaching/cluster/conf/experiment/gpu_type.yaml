# @package _global_
# Run it once for each type, with hydra.launcher.gres=gpu:TYPE:1.
data: memory
device: cuda

hydra:
  job:
    name: gpu_type
