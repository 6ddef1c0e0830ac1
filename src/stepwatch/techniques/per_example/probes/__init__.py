"""The one-time checks: experiments on the user's model, which show what its layer types cannot."""
