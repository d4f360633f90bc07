"""`explain`: the report on a model. Start at `explain`; `watch` sees the copies of a real run."""
