"""Trials: runs of a script that are cut short or repeated, and so must change nothing.

`trial` starts one, with `protection/` guarding the user's files and `services` their trackers.
`compare` runs two `commands` as trials. Inside each script, `training` and `counting` fill in what
`observed` defines. From that, `work` finds a common unit of work, and `verdict` judges.
"""
