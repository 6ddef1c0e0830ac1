"""Per-example gradients and clipping. A step goes through these modules in order.

1. `api` has the public functions, and `arguments` checks what they were given and makes a `Job`.
2. `methods` splits the batch into chunks, and runs the fastest method that is right for the model.
3. Record: `hooks` is the one-pass method. Its `recorder` keeps the input of each call that `layers`
   has a rule for, and `backward` pairs those with their output gradients, often as `factors`.
   The slower methods, vmap and a loop, are in `separately`.
4. Norms, scale, sum: `clipping`.

`probes` tests the model when it is first seen. Later steps only look up what it found, and
`steering` notices when that may no longer hold.
"""
