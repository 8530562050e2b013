import pickle
from contextlib import nullcontext

import pytest

from modelfmt.runtime import run
from modelfmt.runtime.engines.process import EngineProcess
from modelfmt.runtime.engines.worker import _Worker


class LocalEngine(EngineProcess):
    """An engine in the test's own process. Requests and replies are still pickled."""

    def __init__(self, runnable):
        self.runnable, self.worker = runnable, _Worker()

    def _request(self, purpose, method, *arguments):
        receiver = self.worker if hasattr(self.worker, method) else self.worker.session
        reply = getattr(receiver, method)(*pickle.loads(pickle.dumps(arguments)))
        return pickle.loads(pickle.dumps(reply))


@pytest.fixture
def local_engines(monkeypatch):
    """Spare `run` and `compare` a child process for each model. `monkeypatch.undo()` ends that."""
    monkeypatch.setattr(run, "start_engine", lambda runnable: nullcontext(LocalEngine(runnable)))
