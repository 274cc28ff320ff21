"""The tasks that wait for a place in the batch."""

from collections import Counter, OrderedDict
from collections.abc import Container, Iterator

from kvdecode.engine.task import Task


class Waiting:
    """A line for each call, so that choosing does not walk past a call's thousands of tasks."""

    def __init__(self) -> None:
        self._lines: OrderedDict[object, OrderedDict[Task, None]] = OrderedDict()
        self.count = 0

    def __iter__(self) -> Iterator[Task]:
        return (task for line in self._lines.values() for task in line)

    def __contains__(self, task: Task) -> bool:
        return task in self._lines.get(task.call, ())

    def add(self, task: Task, *, first: bool = False) -> None:
        line = self._lines.setdefault(task.call, OrderedDict())
        self.count += task not in line
        line[task] = None
        if first:
            line.move_to_end(task, last=False)
            self._lines.move_to_end(task.call, last=False)

    def remove(self, task: Task) -> None:
        line = self._lines[task.call]
        del line[task]
        self.count -= 1
        if not line:
            del self._lines[task.call]

    def next(self, running: Counter[object], passed: Container[object]) -> Task | None:
        """The first task of the call that has the fewest `running`, and of those the oldest."""
        best = None
        for call in self._lines:
            if call not in passed and (best is None or running[call] < running[best]):
                best = call
                if not running[call]:
                    break
        return None if best is None else next(iter(self._lines[best]))
