defaults:
  - _self_
  - cluster: local
  - experiment: null

algorithm: train # or no_op, which only takes each batch
data: disk # or memory
batch_size: 32
workers: 0
cores: null # pin the job to this many; null leaves it all that it was given
device: auto # or cpu, or cuda
seconds: 10 # of training, after the warm-up
timeout: 240 # seconds, for the whole job
logger: csv # or wandb
results: multirun

hydra:
  mode: MULTIRUN
  job:
    name: baseline
  sweep:
    dir: ${results}/${hydra.job.name}/${now:%Y-%m-%d_%H-%M-%S_%f}
  callbacks:
    summary:
      _target_: stepwatch.teaching.cluster.job.Summary
