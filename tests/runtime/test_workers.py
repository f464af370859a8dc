"""The threads that run a call's tasks on several devices."""

import threading

from poptorch_like.compiler.executable import Task
from poptorch_like.runtime.workers import Workers


def test_a_failed_update_leaves_no_thread_waiting_for_it():
    holding, failing, begun = (threading.Event() for _ in range(3))
    raised = []

    class SlowError(Exception):
        def add_note(self, note):
            """Lets the other thread begin its part of the update while the failure is handled."""
            failing.set()
            begun.wait()

    def fail():
        holding.wait()
        raise SlowError

    def hold():
        holding.set()
        failing.wait()

    def call():
        try:
            workers.run([[0], [1, 2, 3]])
        except SlowError as error:
            raised.append(error)

    tasks = [
        Task("update", 0, {}, commit=1),
        Task("hold", 1, {}),
        Task("update", 1, {}, commit=1),
        Task("update", 1, {}, after=(0,), commit=1),
    ]
    workers = Workers(tasks, [fail, hold, begun.set, lambda: raised.append("the last task ran")])
    (caller := threading.Thread(target=call, daemon=True)).start()
    caller.join(30)
    assert [type(error) for error in raised] == [SlowError]
