"""A training script under Hydra, its results, and a timed DDP run."""
