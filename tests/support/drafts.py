"""A made-up clock for an engine with a draft model, so that no test depends on real time."""

from kvgrove.runtime import draft_model


class Clock:
    """Only steps take time. Each costs a fixed amount, and another for each of its tokens."""

    def __init__(self, monkeypatch):
        self.now = 0.0
        monkeypatch.setattr(draft_model, "perf_counter", lambda: self.now)

    def watch(self, engine, model=(1000, 10), drafter=(8, 1)):
        """Returns two lists that grow: the tokens of each step of the model, and of its drafter."""
        own, draft = engine._instance, engine._instance.loop.drafter
        steps = self.charge(own.backend, *model)
        return steps, self.charge(draft.instance.backend, *drafter) if draft else []

    def charge(self, backend, fixed, each):
        sizes, launch = [], backend.launch

        def timed_launch(batch):
            sizes.append(len(batch.tokens))
            self.now += fixed + each * len(batch.tokens)
            return launch(batch)

        backend.launch = timed_launch
        return sizes
