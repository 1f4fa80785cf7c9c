"""Jobs: recipes that the server runs in the background, each in a worker process of its own.

`routes` receives a job's `form` into the `store`. The `queue` has `processes` start a `worker`,
which enters a `sandbox` and calls `prune_checkpoint`. One start of a worker is an attempt.
"""
