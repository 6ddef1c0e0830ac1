# @package _global_
defaults:
  - override /hydra/launcher: submitit_slurm

hydra:
  launcher:
    timeout_min: 10 # Keep it over two minutes longer than `timeout`.
    cpus_per_task: 2
    mem_per_cpu: 1500M # and not mem_gb, which a job's tasks would have to share
    gres: null # such as gpu:1, or gpu:a100:1
    partition: null
