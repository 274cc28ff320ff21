"""A chat template that runs away is stopped, and a sound one is not changed."""

import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from pathlib import Path

import pytest
from text_models import variant
from transformers.utils.chat_template_utils import _compile_jinja_template as reference

from kvdecode import ModelError, RequestError
from kvdecode.text.chat import template_budget
from kvdecode.text.chat.template import render

USER = [{"role": "user", "content": "a <b>\tc"}]
FOREVER = "{% for i in range(99999) %}{% for j in range(99999) %}BODY{% endfor %}{% endfor %}"
BIG = "{% set big = 'a' * 1000000 %}{% set many = range(20000) | list %}"


def doubled(start, step):
    loop = f"{{% for i in range(80) %}}{{% set ns.x = {step} %}}{{% endfor %}}"
    return f"{{% set ns = namespace(x={start}) %}}{loop}{{% set x = ns.x %}}"


# Small in memory, but with 2**80 leaves.
TREES = "{% set y = x %}".join([doubled("'a' * 999", "(ns.x, ns.x)")] * 2)

SLOW = [
    FOREVER.replace("BODY", ""),
    FOREVER.replace("BODY", "{% continue %}"),
    "{% for i in range(99999) %}{% for j in range(99999) if false %}{% endfor %}{% endfor %}",
    "{% macro f(n) %}{% if n %}{{ f(n - 1) }}{{ f(n - 1) }}{% endif %}{% endmacro %}{{ f(60) }}",
    "{% for i in [0, 0] recursive %}{{ loop([0, 0]) if loop.depth < 60 }}{% endfor %}",
    "{{ ([range(999) | list] * 9999) | map('select', 'none') | map('list') | list }}",
    "{{ ([range(9999) | list] * 9999) | map('list') | select('none') | list }}",
    "{% set s = 'a' %}" + "{% if 'ab' in s %}{% endif %}" * 600,
]
LARGE = [
    FOREVER.replace("BODY", "a" * 1000),
    BIG + "{% set s %}{% for i in many %}{{ big }}{% endfor %}{% endset %}",
    BIG + "{% filter length %}{% for i in many %}{{ [big] }}{% endfor %}{% endfilter %}",
    BIG + "{% autoescape true %}{% set s %}{% for i in many %}{{ big }}{% endfor %}{% endset %}"
    "{% endautoescape %}",
    BIG + "{% macro f(s) %}{{ f(s ~ 'a') }}{% endmacro %}{{ f(big) }}",
    BIG + "{% macro f(s) %}{{ f(s[1:]) }}{% endmacro %}{{ f(big) }}",
    BIG + doubled("[]", "[ns.x, big ~ i]"),
    *(doubled("'a'", step) for step in ("ns.x + ns.x", "ns.x ~ ns.x", "ns.x * 2")),
    *(doubled("'a'", step) for step in ("[ns.x, ns.x] | join", "'%s%s' % (ns.x, ns.x)")),
    doubled("'\\\\'", "ns.x | tojson"),
    doubled("[1]", "ns.x + ns.x"),
    doubled("3", "ns.x * ns.x"),
    *(
        TREES + f"{{{{ {use} }}}}"
        for use in ("x", "ns", "x == y", "x in [y]", "x is eq y", "x ~ 1")
    ),
    *(TREES + f"{{{{ {use} }}}}" for use in ("{x: 1}", "{}[x]", "x | tojson", "[x].index(y)")),
    *(TREES + f"{{{{ {use} }}}}" for use in ("raise_exception(x)", "{}.keys() - [x]", "'%s' % ns")),
    *(
        TREES + f"{{{{ [1] | {use} | list }}}}"
        for use in ("map(x)", "select(x)", "map(attribute=x)")
    ),
    *(
        BIG + f"{{% set s = {expression} %}}"
        for expression in [
            *("'a' * 10**12", "10**12 * [1]", "9 ** 9999999999", "('f' * 99999) | int(0, 16)"),
            *("'a' | center(10**12)", "'a'.ljust(10**12)", "'a'.zfill(10**12)"),
            *("'a\nb' | indent(10**12)", "('\n' * 99999) | indent(big, blank=true)"),
            *("'\t'.expandtabs(10**9)", "(1).to_bytes(length=10**12)", "'a'.encode() * 10**12"),
            *("big | replace('a', big)", "big.replace('', big)", "big.translate({97: big})"),
            *("many | join(big)", "big.join(range(999) | map('string'))", "([big] * 9999) | join"),
            *("'%999999999999d' % 1", "'%.999999999f' | format(1)", "'%*d' % (10**12, 1)"),
            *("('%(a)s' * 9999) % {'a': big}", "'%999999999999d' is odd"),
            *("'{:999999999999}'.format(1)", "'{:{}}'.format(1, 10**12)"),
            *("('{0}' * 9999).format(big)", "('{a}' * 9999).format_map({'a': big})"),
            *("[1] | tojson(indent=10**12)", "many | tojson(indent=10**6)"),
            *("many | tojson(separators=(big, ''))", "strftime_now('%999999999Y' * 9999)"),
            *("[1] | batch(10**12, 0) | list", "[1] | slice(10**12) | list"),
            *("many | map('center', 10**6) | list", "1 | round(-(10**9))"),
            *("big | wordwrap(1)", "('a ' * 9999) | wordwrap(1, wrapstring=big)"),
            *("([[1]] * 29999) | sum(start=[])", "big.strip('b' * 99999 + 'a')"),
            *("big.rfind('ab' + 'a' * 99999)", "big.encode('punycode')", "{}.fromkeys(many)"),
            *("('<a>' * 999999) | striptags", "big | urlize", "{big: many} | pprint"),
        ]
    ),
    # Jinja would compute these while it compiles.
    "{{ 'a' | center(999999999999) }}",
    "{% if false %}{{ 9 ** 9999999999 }}{% endif %}{{ 'a' * 999999999999 }}",
    "{% autoescape 'a' | center(999999999999) %}{% endautoescape %}",
]


@pytest.fixture
def clock(monkeypatch):
    """Each reading takes a millisecond, so that no test waits, or depends on the machine."""
    readings = count()
    for name in ("monotonic", "thread_time"):
        monkeypatch.setattr(template_budget, name, lambda: next(readings) / 1000)
    return readings


@pytest.fixture
def no_clock(monkeypatch):
    monkeypatch.setattr(template_budget, "monotonic", lambda: 0)


@pytest.mark.parametrize("source", SLOW, ids=range(len(SLOW)))
def test_a_slow_template_is_stopped(clock, source):
    with pytest.raises(RequestError, match=r"ran for over 0\.5 seconds"):
        render(source, {"messages": USER})


@pytest.mark.parametrize("source", LARGE, ids=[source[-50:] for source in LARGE])
def test_a_large_value_is_never_made(no_clock, source):
    tracemalloc.start()
    try:
        with pytest.raises(RequestError, match=r"made (over \d+ characters|a number)"):
            render(source, {"messages": USER})
        assert tracemalloc.get_traced_memory()[1] < 64 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("source", "error", "reason"),
    [
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", RequestError, "recursion"),
        ("{{ range(10**9) | length }}", RequestError, "Range too big"),
        ("{{ lipsum(10**9) }}", RequestError, "lipsum"),
        ("{{ " + "(" * 9999 + "1" + ")" * 9999 + " }}", ModelError, "not valid"),
        ("{{ 1 }}" * 99999, ModelError, "699993 characters"),
    ],
    ids=range(5),
)
def test_other_excesses(source, error, reason):
    with pytest.raises(error, match=reason):
        render(source, {"messages": USER})


def test_a_runaway_fails_alone_on_any_thread(tmp_path):
    source = (
        "{{ messages[0].content }}{% if messages[0].role == 'system' %}" + SLOW[0] + "{% endif %}"
    )
    tokenizer = variant(tmp_path, chat_template=source)
    with ThreadPoolExecutor(2) as pool:
        runaway = pool.submit(tokenizer.encode_chat, [{"role": "system", "content": "a"}])
        ids = pool.submit(tokenizer.encode_chat, USER).result()
        assert "was stopped" in str(runaway.exception())
        assert ids == pool.submit(tokenizer.encode_chat, USER).result()
    assert tokenizer.decode(ids) == USER[0]["content"]


def test_a_runaway_is_run_once(tmp_path, clock):
    """Not again after the trial of whether it reads parts."""
    tokenizer = variant(tmp_path, chat_template=SLOW[0])
    with pytest.raises(RequestError, match="was stopped"):
        tokenizer.encode_chat([{"role": "user", "content": [{"type": "text", "text": "a"}]}])
    assert 500 < next(clock) < 600


def test_a_template_may_scan_all_messages_for_each(monkeypatch):
    readings = count()  # Each takes 5 microseconds, as a turn of a loop does on a slow machine.
    for name in ("monotonic", "thread_time"):
        monkeypatch.setattr(template_budget, name, lambda: next(readings) * 5e-6)
    source = "{% for m in messages %}{% for other in messages %}{% endfor %}.{% endfor %}"
    assert render(source, {"messages": USER * 600}) == "." * 600


def test_one_long_pause_is_not_a_runaway(monkeypatch):
    pauses = []
    for name in ("monotonic", "thread_time"):
        monkeypatch.setattr(template_budget, name, lambda: sum(pauses))
    source = "{% for i in range(9) %}{{ pause() if i == 2 }}{% endfor %}"
    assert render(source, {"pause": lambda: pauses.append(99)}) == "None"


def test_a_debugger_keeps_its_hooks():
    hooks = sys.gettrace(), sys.getprofile()
    assert (
        render("{{ same() }}", {"same": lambda: hooks == (sys.gettrace(), sys.getprofile())})
        == "True"
    )


SOUND = [
    "{% for x in 'ab' %}{{ loop | attr('index') }}{{ (loop | default(0)).last }}{% endfor %}",
    "{% set ns = namespace(none=[] | select) %}{{ 'a generator' if ns.none }}",
    "{{ 'a' ~ 1 ~ none ~ [m] ~ missing }}{{ 2 ** 10 - 7 % 4 * 1.5 }}{{ 2 ** -1 }}{{ '=' * 3 }}",
    "{{ 1 < 2 < 3 }}{{ m in messages }}{{ m == messages[-1] }}{{ m.content[1:][::-1] }}",
    "{{ '%s %5d %.2f' % ('a', 1, 2) }}{{ '%(role)s' % m }}{{ '%s' | format(m) }}{{ '%s' % m }}",
    "{{ '{} {:>{}} {r!r}'.format(1, 2, 3, r=m) }}{{ '{role}'.format_map(m) }}{{ 'a'.zfill(3) }}",
    "{{ m.content | replace('a', 'bb', 1) | indent(2, true) | center(30) | trim(' b') }}",
    "{{ m.content.replace('a', 'b').strip('c').rsplit(' ', maxsplit=1) }}{{ missing | trim }}",
    "{{ m.content.expandtabs().translate({97: 'x'}).encode('utf-8').decode() }}",
    "{{ ', '.join(messages | map(attribute='role')) }}"
    "{{ messages | join(d='|', attribute='role') }}",
    "{{ missing | join(',') }}{{ missing | replace('a', 'b') }}{{ m.items() | list }}"
    "{{ m | join }}",
    "{{ m | tojson }}{{ m | tojson(indent=2, sort_keys=true) }}"
    "{{ m | tojson(separators=(',', ':')) }}",
    "{{ range(5) | batch(2, 0) | list }}{{ range(5) | slice(2) | list }}"
    "{{ [[1], [2]] | sum(start=[]) }}",
    "{{ m.content | wordwrap(3, true, '|', false) | striptags | urlize }}"
    "{{ m | pprint }}{{ 1.26 | round(1) }}",
    "{{ messages | selectattr('role', 'in', ['user']) | first }}{{ 3 is odd }}"
    "{{ 4 is divisibleby 2 }}",
    "{{ m | dictsort }}{{ [1, 1] | unique | list }}{{ dict(a=1) }}{{ m.keys() - ['role'] }}",
    "{% for x in 'abc' if x != 'b' %}{{ loop.length }}{{ loop.cycle(1, 2) }}{{ loop.changed(x) }}"
    "{% else %}none{% endfor %}{% for x in [[[]], []] recursive %}({{ loop(x) }}){% endfor %}",
    "{% macro f(a, b=2) %}{{ a }}{{ b }}{{ caller() }}{% endmacro %}{% call f(1) %}c{% endcall %}",
    "{% autoescape true %}<{{ m.content ~ ('<' | safe) }}{{ m.content }}{% endautoescape %}",
    "{{ (m | tojson | safe) + '<' }}{{ 'a' | safe ~ '<' }}{% set s | upper %}a{% endset %}{{ s }}",
]


@pytest.mark.parametrize("source", SOUND)
def test_a_sound_template_gives_what_transformers_gives(source):
    variables = {"messages": USER, "m": USER[0]}
    assert render(source, variables) == reference(source).render(variables)


PIECE_BY_PIECE = (
    "{% set ns = namespace(text='') %}{% for m in messages %}"
    "{% if loop.index0 % 16 == 0 and m in messages %}"
    "{% set ns.text = ns.text + m.content * 16 %}{% endif %}{% endfor %}{{ ns.text }}"
)


@pytest.mark.parametrize("name", ["qwen3", "gemma3", "mistral", "llama3", None])
def test_the_largest_request_that_the_server_takes(name):
    path = Path(__file__).parents[1] / "templates" / f"{name}.jinja"
    source = path.read_text() if name else PIECE_BY_PIECE
    messages = [{"role": role, "content": "word " * 200} for role in ["user", "assistant"] * 2048]
    variables = {"messages": messages, "tools": None, "bos_token": "<s>", "eos_token": "</s>"}
    assert render(source, variables) == reference(source).render(variables)
