repeat: 1  # changes nothing, so that a sweep can run a setting again
no_op: false
workers: 0
batch_size: 32
device: auto
warm_up: 4
steps: 100

hydra:
  job:
    chdir: true  # Each job runs in a folder of its own.
