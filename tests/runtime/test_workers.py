"""The threads that run a call's tasks on several devices."""

import threading

from poptorch_like.compiler.executable import Task
from poptorch_like.runtime.workers import Workers


def test_a_failed_update_leaves_no_thread_waiting_for_it():
    failing, begun, raised = threading.Event(), threading.Event(), []

    class SlowError(Exception):
        def add_note(self, note):
            """Lets the other thread begin its part of the update while the failure is handled."""
            failing.set()
            begun.wait()

    def fail():
        raise SlowError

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
    started = threading.Event()
    runs = [lambda: started.wait() and fail(), lambda: (started.set(), failing.wait()), begun.set]
    workers = Workers(tasks, [*runs, lambda: raised.append("the last task ran")])
    (caller := threading.Thread(target=call, daemon=True)).start()
    caller.join(30)
    assert [type(error) for error in raised] == [SlowError]
