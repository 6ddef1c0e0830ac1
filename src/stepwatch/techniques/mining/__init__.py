"""Spending the backward pass on the samples that carry the gradient."""
