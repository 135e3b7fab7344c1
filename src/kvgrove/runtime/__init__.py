"""The one thread that owns an engine: it schedules, runs, samples and publishes."""
