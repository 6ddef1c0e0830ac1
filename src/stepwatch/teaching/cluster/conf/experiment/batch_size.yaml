# @package _global_
data: memory

hydra:
  job:
    name: batch_size
  sweeper:
    params:
      batch_size: 32,128,512
