"""The one loop. A step is three calls: choose the rows, run them, record the results."""

import functools
import sys
import traceback
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar, cast

from kvdecode import runtime
from kvdecode.engine.drafter import Draft
from kvdecode.engine.pages import TokenSequence
from kvdecode.engine.scheduler import Scheduler
from kvdecode.engine.snapshots import open_pool
from kvdecode.engine.speculation import Speculator
from kvdecode.engine.step_lock import StepLock
from kvdecode.engine.task import Task
from kvdecode.engine.waiting import Waiting
from kvdecode.errors import KVDecodeError, NumericsError, RequestError
from kvdecode.results import FinishReason, Stats
from kvdecode.runtime import Row, Runner

T = TypeVar("T")


class Loop:
    """Thread-safe. `add`, `cancel` and `release` never wait: the next turn does their work."""

    def __init__(
        self, runner: Runner, prefix_cache: bool, speculator: Speculator | None = None
    ) -> None:
        self.runner = runner
        self.speculator = speculator
        self.pool = open_pool(runner, prefix_cache)
        self.scheduler = Scheduler(runner.limits, self.pool)
        self._lock = StepLock()
        self._arrivals: deque[Task] = deque()
        self._notes: deque[Callable[[], None]] = deque()
        self._unfinished: set[Task] = set()
        self._may_run_ahead = runner.device != "cpu" and runner.name == "paged" and not speculator
        self._ahead: set[Task] = set()
        self.closed = False
        self._steps = self._computed = self._generated = 0

    def add(self, tasks: Sequence[Task]) -> None:
        """Queue the tasks of one call."""
        self.check_open()
        for task in tasks:
            task.call = tasks[0].call
        self._arrivals.extend(tasks)

    def cancel(self, tasks: Iterable[Task]) -> None:
        for task in tasks:
            if task.finish_reason is None:
                self._notes.append(functools.partial(self._finish, task, "cancelled"))
        self._settle_soon()

    def release(self, sequence: TokenSequence) -> None:
        """Let go of a context's sequence."""

        def note() -> None:
            if all(task.sequence is not sequence for task in self.scheduler.running):
                self.pool.uncache(sequence)
            self.scheduler.kept.pop(sequence, None)

        self._notes.append(note)
        self._settle_soon()

    def check_caller(self) -> None:
        """Refuse a logits processor, before it waits for a thread that is waiting for it."""
        self._lock.identify()

    def step_unless(self, ready: Callable[[], object]) -> None:
        """Run one step, unless another thread's steps make `ready` true first."""
        self._lock.take_unless(ready, self._step)

    def complete(self, tasks: Sequence[Task]) -> None:
        """Run tasks to their ends. The first error cancels the rest, and is raised."""
        try:
            self.add(tasks)
            for task in tasks:
                self.wait_for(task)
                if task.error is not None:
                    raise cast(Exception, task.take_error())
        finally:
            self.cancel(tasks)

    def wait_for(self, task: Task) -> None:
        while task.finish_reason is None:
            self.step_unless(functools.partial(getattr, task, "finish_reason"))

    def edit(self, work: Callable[[], T], *, even_closed: bool = False) -> T:
        """Change sequences or pages between two steps."""

        def turn() -> T:
            if not even_closed:
                self.check_open()
            self._settle()
            try:
                return work()
            except BaseException:
                self._recover()
                raise

        return self._lock.take(turn)

    def close(self) -> None:
        def turn() -> None:
            self.closed = True
            self._settle()
            self.pool.reset(self.scheduler.kept)
            self.runner.close()
            if self.speculator is not None:
                self.speculator.close()

        # At exit, a stopped daemon thread may hold the turn.
        if not (sys.is_finalizing() or self._lock.is_lost):
            self._lock.take(turn)

    def stats(self) -> Stats:
        runner, scheduler, speculator = self.runner, self.scheduler, self.speculator
        return Stats(
            runner=runner.name,
            device=runner.device,
            precision=runner.precision,
            kv_dtype=runner.kv_dtype,
            threads=runner.threads,
            max_length=runner.limits.max_length,
            max_batch=runner.limits.max_batch,
            kv_bytes=runner.kv_bytes,
            kv_allocations=runner.kv_allocations,
            pages=self.pool.pages.count,
            pages_used=len(self.pool.pages.holders),
            pages_cached=len(self.pool.pages.idle),
            running=len(scheduler.running),
            waiting=scheduler.waiting.count + len(self._arrivals),
            steps=self._steps,
            computed_tokens=self._computed,
            cached_tokens=scheduler.cached_tokens,
            generated_tokens=self._generated,
            preemptions=scheduler.preemptions,
            drafted_tokens=speculator.drafted if speculator else 0,
            accepted_tokens=speculator.accepted if speculator else 0,
        )

    def check_open(self) -> None:
        if self._lock.is_lost:
            self.check_caller()
        if self.closed:
            raise RequestError("This LLM is closed.")

    def _step(self) -> None:
        if self._arrivals or self._notes:
            self._settle()
        try:
            tasks, rows = self.scheduler.schedule()
        except BaseException:
            self._recover()
            raise
        if tasks and self._may_run_ahead:
            self._run_overlapped(tasks, rows)
        elif tasks and not (self.speculator and self._speculate(self.speculator, tasks, rows)):
            self._run(tasks, rows)
        if self._notes:
            self._settle()

    def _run_overlapped(self, tasks: list[Task], rows: list[Row]) -> None:
        """A GPU starts the next step while this one is recorded. New rows wait for that one."""
        started = [i for i, task in enumerate(tasks) if task in self._ahead]
        self._ahead = set()
        if 0 < len(started) < len(tasks):
            self._run([tasks[i] for i in started], [rows[i] for i in started])
            return
        try:
            for task in tasks:  # A row has its sequence's own list of pages.
                if (
                    task.end % self.pool.page_tokens == 0
                    and task.end < self.runner.limits.max_length
                ):
                    self.pool.reserve(task.sequence, task.end + 1)
        except BaseException:
            self._recover()
            raise
        self._run(tasks, rows, ahead=any(task.goes_on for task in tasks))
        if self.runner.is_ahead:
            self._ahead = {task for task in tasks if task.finish_reason is None}

    def _run(self, tasks: list[Task], rows: list[Row], ahead: bool = False) -> None:
        # Nothing advances until this returns, so a Ctrl-C here only means that it runs again.
        try:
            tokens = self.runner.step_ahead(rows) if ahead else self.runner.step(rows)
        except (KVDecodeError, MemoryError) as error:
            if len(tasks) == 1:
                failure = functools.partial(self._finish, tasks[0], "error", _detached(error))
                self._notes.append(failure)
            else:  # One request's error is never another's: find out whose it is.
                for task, row in zip(tasks, rows, strict=True):
                    self._run([task], [row])
        else:
            self._record_step(tasks, rows, tokens, {})

    def _speculate(self, speculator: Speculator, tasks: list[Task], rows: list[Row]) -> bool:
        """Run the rows with drafts. False if they have yet to run, without."""
        if not (drafts := speculator.propose(tasks, rows, self._lengthen)):
            return False
        rows = [
            self._lengthen(task, row, drafts[task].tokens) if task in drafts else row
            for task, row in zip(tasks, rows, strict=True)
        ]
        try:
            tokens = self.runner.step(rows)
        except (KVDecodeError, MemoryError):
            tokens = [runtime.UNSOUND]
        if runtime.UNSOUND in tokens:  # Perhaps at a position that is never reached.
            speculator.rest()
            return False
        self._record_step(tasks, rows, tokens, drafts)
        return True

    def _lengthen(self, task: Task, row: Row, draft: list[int]) -> Row:
        # However the step ends, the pages that only its drafts needed go back before the next.
        self._notes.append(functools.partial(self.scheduler.trim, task))
        try:
            return self.pool.lengthen(task.sequence, row, draft)
        except BaseException:
            self._recover()
            raise

    def _record_step(
        self, tasks: list[Task], rows: list[Row], tokens: list[int], drafts: dict[Task, Draft]
    ) -> None:
        self._steps += 1
        speculator, first = self.speculator, 0
        if speculator is not None:
            speculator.measure(rows)
        try:
            for task, row, token in zip(tasks, rows, tokens, strict=True):
                draft, accepted = drafts.get(task), 0
                if draft and draft.tokens:
                    accepted = self._check(task, row, first)
                else:
                    self._record(task, row, token, first)
                if draft and speculator:
                    speculator.review(draft, accepted)
                first += row.results
        except BaseException:
            self._recover()
            raise

    def _check(self, task: Task, row: Row, first: int) -> int:
        """Record each result as a step of its own, while its draw is the token fed after it.

        Returns how many were. The rest is never counted as cached, and is simply overwritten.
        """
        fed, position = row.tokens, row.position
        for i, given in enumerate(fed):
            logits = self.runner.logits[first + i]
            token = runtime.NO_TOKEN if task.sampler is None else task.sampler.draw(logits)
            self._record(task, Row([given], position + i, row.pages, 1), token, first + i)
            right = i + 1 < len(fed) and task.sequence.tokens[position + i + 1 :] == [fed[i + 1]]
            if not right or task.finish_reason is not None:
                break
        self._computed += len(fed) - 1 - i
        return i + right

    def _record(self, task: Task, row: Row, token: int, first: int) -> None:
        fed, sequence = len(row.tokens), task.sequence
        self._computed += fed
        if token == runtime.UNSOUND:
            self._finish(task, "error", self._diagnose(row))
            return
        self.pool.advance(sequence, fed)
        length = len(sequence.tokens)
        try:
            reason = task.record(token, self.runner.logits, first, row.results)
        except Exception as error:
            self._finish(task, "error", _detached(error))
            return
        self._generated += len(sequence.tokens) - length
        if reason is not None:
            self._finish(task, reason)

    def _diagnose(self, row: Row) -> NumericsError:
        end = row.position + len(row.tokens)
        cache = self.runner.first_bad_cache(row)
        where = f"The first cache to go bad is {cache}" if cache else "The KV cache is finite"
        return NumericsError(
            f"The model's logits are NaN, infinite or all the same by position "
            f"{end - 1}. {where}. Try a wider precision or kv_dtype, and check "
            "that the model's files are whole."
        )

    def _finish(self, task: Task, reason: FinishReason, error: Exception | None = None) -> None:
        if task.finish_reason is None:
            self.scheduler.remove(task)
            task.finish(reason, error)
        self._ahead.discard(task)
        self._unfinished.discard(task)

    def _settle_soon(self) -> None:
        if self._notes:
            self._lock.take_if_free(self._settle)

    def _settle(self) -> None:
        """Take in arrivals and notes. Each leaves its queue only once it has been dealt with."""
        try:
            while self._arrivals or self._notes:
                if self._arrivals:
                    if (task := self._arrivals[0]).finish_reason is None:
                        self._unfinished.add(task)
                        self.scheduler.waiting.add(task)
                    self._arrivals.popleft()
                else:
                    self._notes[0]()
                    self._notes.popleft()
            if self.closed:
                for task in list(self._unfinished):
                    self._finish(task, "cancelled")
        except BaseException:
            self._recover()
            raise

    def _recover(self) -> None:
        """After an interrupt amid the bookkeeping, drop all KV. Every task carries on."""
        scheduler = self.scheduler
        self.pool.reset([*scheduler.kept, *(task.sequence for task in self._unfinished)])
        self._unfinished = {task for task in self._unfinished if task.finish_reason is None}
        queue = dict.fromkeys([*scheduler.running, *scheduler.waiting, *self._unfinished])
        scheduler.running.clear()
        scheduler.waiting = Waiting()
        for task in queue:
            if task in self._unfinished:
                task.repair()
                scheduler.waiting.add(task)


def _detached(error: Exception) -> Exception:
    """Turn tracebacks into notes. Their frames would keep the model's memory, even once closed."""
    catcher = sys._getframe(1)
    links: list[BaseException | None] = [error]
    while links:
        if (link := links.pop()) is None or (trace := link.__traceback__) is None:
            continue
        # An exception that the caller was already handling is in the chain too, and is not ours.
        if any(frame is catcher for frame, _ in traceback.walk_stack(trace.tb_frame)):
            if not isinstance(link, KVDecodeError):
                link.add_note("Raised at:\n" + "".join(traceback.format_tb(trace)))
            link.__traceback__ = None
            links += [link.__cause__, link.__context__]
    return error
