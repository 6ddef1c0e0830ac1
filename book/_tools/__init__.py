"""The tools that record and build the book.

`address`, `kit`, `record`, `take_in` and `wheels` are commands. Run one from the checkout's root,
as `python -m book._tools.NAME`. They use three folders, each of which imports only from those
before it: `evidence`, `slides` and `site`. Any of them may use `checkout` and `links`.
"""
