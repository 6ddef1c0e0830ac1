"""Reading what torch.profiler records. Nothing here imports torch, so the command starts fast."""
