"""Trials: runs of a script that are cut short or repeated, and so must change nothing.

`trial` starts one, and `protection/` guards the user's files, apart from their `caches`. In the
script, `sitecustomize` installs `services`, `shortcut` and `interruptions`.

`compare` runs two `commands` as trials. Inside each script, `training` and `counting` fill in what
`observed` defines. From that, `work` finds a common unit of work, and `verdict` judges.
"""
