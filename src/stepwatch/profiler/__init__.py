"""Finding what makes a run slow: `stepwatch run`, `report`, `watch` and `diagnose`."""
