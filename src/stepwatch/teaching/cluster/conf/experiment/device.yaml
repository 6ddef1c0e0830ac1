# @package _global_
data: memory

hydra:
  job:
    name: device
  sweeper:
    params:
      device: cpu,cuda
