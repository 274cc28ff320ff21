"""The threads that built models share: how many there are, and when they run."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from references import tokens
from test_process import on_linux, output_of

from kvdecode import LLM, SamplingParams

WATCH = """
import time
def threads():
    return set(os.listdir("/proc/self/task"))
def work(llm):
    llm.generate_batch([[5, 6], [7]], max_tokens=4, temperature=1, ignore_eos=True)
def until(condition):
    for _ in range(600):
        if condition():
            return True
        time.sleep(0.05)
    return False
work(LLM(folder, threads=1))
others = threads()
"""


@on_linux
def test_models_that_take_turns_share_threads_that_end_with_them(llama):
    code = """
first, second = LLM(folder, threads=4), LLM(folder, threads=4, precision="int8")
work(first)
helpers = threads() - others
work(second)
print(len(helpers), threads() - others == helpers)
first.close()
work(second)
print(until(lambda: len(threads() - others) == 3))
second.close()
print(until(lambda: threads() <= others))
"""
    assert output_of(WATCH + code, llama[0]) == ["3", "True", "True", "True"]


@on_linux
def test_idle_threads_sleep_and_wake_for_work(llama):
    code = """
llm = LLM(folder, threads=3)
work(llm)
def states():
    lines = (line for name in threads() - others for line in open(f"/proc/self/task/{name}/status"))
    return [line.split()[1] for line in lines if line.startswith(("State", "voluntary"))]
def asleep():
    before = states()
    time.sleep(0.05)
    return before == states() and before[::2] == ["S", "S"]
print(until(asleep))
before = states()
work(llm)
print(until(asleep), all(int(a) > int(b) for a, b in zip(states()[1::2], before[1::2])))
"""
    assert output_of(WATCH + code, llama[0]) == ["True"] * 3


@on_linux
def test_a_forked_child_starts_threads_of_its_own(llama):
    code = """
llm = LLM(folder, threads=3)
work(llm)
if not os.fork():
    others = threads()
    work(llm)
    print(len(threads() - others))
    sys.exit()
assert os.wait()[1] == 0
"""
    assert output_of(WATCH + code, llama[0]) == ["2"]


@pytest.mark.parametrize("threads", [2, 17])
def test_models_that_step_at_once_draw_what_one_thread_draws(llama, threads):
    prompts = [tokens(3 + 5 * i, seed=i) for i in range(9)]
    params = [
        SamplingParams(max_tokens=20, ignore_eos=True, top_p=0.9, seed=i, top_k=i % 2 * 30)
        for i in range(9)
    ]

    def answers(count):
        with LLM(llama[0], threads=count) as llm:
            return [each.token_ids for each in llm.generate_batch(prompts, params)]

    expected = answers(1)
    with ThreadPoolExecutor(3) as callers:
        assert list(callers.map(answers, [threads] * 6)) == [expected] * 6
