# @package _global_
hydra:
  job:
    name: workers
  sweeper:
    params:
      algorithm: no_op,train
      cores: 1,2,4
      workers: 0,2,4
