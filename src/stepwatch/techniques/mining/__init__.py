"""Two independent ways to spend the backward pass on hard samples, which share `selection`.

`wrapper` picks within a batch, in two `passes` that `refusals` and `verification` guard. `sampler`
draws from a whole dataset by remembered scores, and `loader` puts it behind a DataLoader.
"""
