"""Looking inside a step or a run, to find where its time goes."""
