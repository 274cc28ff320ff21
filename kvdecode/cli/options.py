"""The options that commands share. A command takes a whole group as one parameter."""

import functools
import inspect
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, is_dataclass
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option
from typer.core import TyperCommand

from kvdecode.errors import RequestError
from kvdecode.files import open_text
from kvdecode.params import SamplingParams
from kvdecode.porting import OUR_NAMES, advice

if TYPE_CHECKING:
    from kvdecode.llm import LLM

Model = Annotated[
    str, Argument(metavar="MODEL", help="A hub id, a folder, an .onnx or .gguf file.")
]
Precision = Annotated[
    str, Option(help="Of the weights: auto, fp32, fp16, bf16, int8, int6 or int4.")
]
Calibration = Annotated[
    str | None,
    Option(help="For int4: self, or a text file. A slower build with far less error."),
]
Threads = Annotated[int | None, Option(help="By default, one for each usable core.")]
Base = Annotated[str | None, Option(help="The model under an adapter, if not the one it names.")]
Revision = Annotated[str | None, Option(help="A branch, tag or commit on the hub.")]
Variant = Annotated[str | None, Option(help="Which GGUF file, ONNX file or subfolder to use.")]
Adapter = Annotated[
    str | None, Option(metavar="PATH", help="Use this LoRA adapter: a folder or a hub id.")
]

UNNAMED = "default"
"""The name of an `--adapter` that was given none."""


@dataclass(frozen=True, kw_only=True)
class ModelOptions:
    """The keyword arguments of `LLM`."""

    precision: Precision = "auto"
    calibration: Calibration = None
    device: Annotated[str, Option(help="auto, cpu, cuda, cuda:N or webgpu.")] = "auto"
    max_length: Annotated[int | None, Option(help="The most tokens in one sequence.")] = None
    max_batch: Annotated[int | None, Option(help="The most sequences in one step.")] = None
    kv_memory: Annotated[str | None, Option(help="The KV cache's size, such as 2GiB.")] = None
    kv_dtype: Annotated[str, Option(help="KV type: auto, fp32, fp16, bf16, int16 or int8.")] = (
        "auto"
    )
    threads: Threads = None
    prefix_cache: Annotated[bool, Option(help="Reuse the work on a repeated prefix.")] = True
    speculate: Annotated[
        str, Option(help="Draft tokens: auto, none, self, ngram, or a small model.")
    ] = "auto"
    rewrite: Annotated[bool, Option(help="Move an ONNX export onto the fast path.")] = True
    revision: Revision = None
    variant: Variant = None
    tokenizer: Annotated[str | None, Option(help="Another source for the tokenizer.")] = None
    base: Base = None

    def load(self, model: str, adapters: Mapping[str, str] | None = None) -> "LLM":
        from kvdecode.llm import LLM

        return LLM(model, **asdict(self), adapters=adapters)


@dataclass(frozen=True, kw_only=True)
class SamplingOptions:
    """The fields of `SamplingParams` that shape the text."""

    max_tokens: Annotated[int | None, Option(help="Stop after so many new tokens.")] = None
    min_tokens: Annotated[int | None, Option(help="Do not stop before so many.")] = None
    max_reasoning_tokens: Annotated[int | None, Option(help="End the reasoning after so many.")] = (
        None
    )
    temperature: Annotated[float | None, Option(help="0 is greedy.")] = None
    top_k: Annotated[int | None, Option(help="Draw from the k likeliest tokens.")] = None
    top_p: Annotated[float | None, Option(help="Draw from this much probability.")] = None
    min_p: Annotated[float | None, Option(help="Drop tokens below this share of the best.")] = None
    repetition_penalty: Annotated[float | None, Option(help="Above 1 discourages repeats.")] = None
    presence_penalty: Annotated[float | None, Option(help="Taken once from used tokens.")] = None
    frequency_penalty: Annotated[float | None, Option(help="Taken for each use of a token.")] = None
    logit_bias: Annotated[
        list[str] | None, Option(metavar="ID=BIAS", help="Add to a token's logit. Repeatable.")
    ] = None
    bad_words: Annotated[list[str] | None, Option(help="Never write this. Repeatable.")] = None
    no_repeat_ngram_size: Annotated[
        int | None, Option(help="Never repeat a run of so many tokens.")
    ] = None
    seed: Annotated[int | None, Option(help="Make sampling repeatable.")] = None
    stop: Annotated[list[str] | None, Option(help="Stop before this text. Repeatable.")] = None
    stop_token_ids: Annotated[list[int] | None, Option(help="Stop at this id. Repeatable.")] = None
    ignore_eos: Annotated[bool, Option("--ignore-eos", help="Carry on past EOS.")] = False
    skip_special_tokens: Annotated[bool, Option(help="Leave them out of the text.")] = True
    overflow: Annotated[str, Option(help="When the context is full: stop or shift.")] = "stop"
    json_schema: Annotated[
        str | None, Option(metavar="JSON|@FILE", help="Write JSON that fits this schema.")
    ] = None
    regex: Annotated[str | None, Option(help="Write text that matches this pattern.")] = None
    choices: Annotated[list[str] | None, Option(help="Write one of these. Repeatable.")] = None
    grammar: Annotated[
        str | None, Option(metavar="LARK|@FILE", help="Write text that this grammar accepts.")
    ] = None

    def params(self, adapter: str | None = None) -> SamplingParams:
        fields = asdict(self)
        fields["logit_bias"] = dict(map(_parse_bias, self.logit_bias)) if self.logit_bias else None
        fields["json_schema"] = _text_or_file(self.json_schema, "--json-schema")
        fields["grammar"] = _text_or_file(self.grammar, "--grammar")
        return SamplingParams(**fields, adapter=adapter)


def named_adapters(options: Sequence[str], *, needs_names: bool) -> dict[str, str]:
    """From each NAME=PATH. One without a name is `UNNAMED`."""
    adapters: dict[str, str] = {}
    for option in options:
        name, is_named, path = option.partition("=")
        if not is_named and not needs_names:
            name, path = UNNAMED, option
        if not (name and path):
            raise RequestError(f"--adapter takes NAME=PATH, not {option!r:.200}.")
        if name in adapters:
            raise RequestError(f"Two adapters are called {name!r}. Give each its own NAME=.")
        adapters[name] = path
    return adapters


def _text_or_file(value: str | None, option: str) -> str | None:
    if value is None or not value.startswith("@"):
        if value and not {"{", ":"} & set(value):  # Every schema or grammar has one of them.
            raise RequestError(f"{option} takes the text itself. For a file, write @{value:.200}")
        return value
    path = os.path.expanduser(value[1:])  # noqa: PTH111 (Path's raises on an unknown user)
    with open_text(path, f"{path}, given to {option},", RequestError) as text:
        return text.read()


def _parse_bias(text: str) -> tuple[int, float]:
    token, _, bias = text.partition("=")
    try:
        return int(token), float(bias)
    except ValueError:
        raise RequestError(f"--logit-bias takes ID=BIAS, such as 13=-2.5, not {text!r}.") from None


class Command(TyperCommand):
    """It answers another engine's option with ours."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        try:
            return super().parse_args(ctx, args)
        except Exception as error:  # Typer does not export the class for an unknown option.
            flag = getattr(error, "option_name", "")
            name = flag.removeprefix("--").replace("-", "_")
            ours = "--" + OUR_NAMES.get(name, "").replace("_", "-")
            if any(ours in each.opts for each in self.params):
                ctx.fail(f"There is no option {flag}. Use {ours}.")
            if name not in OUR_NAMES and (cure := advice(name)):
                ctx.fail(f"There is no option {flag}. {'In Python: ' * ('llm.' in cure)}{cure}")
            raise


def with_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Show typer the fields of each dataclass parameter in its place, and gather them again."""
    shown: list[inspect.Parameter] = []
    groups: dict[str, Callable[..., object]] = {}
    for name, parameter in inspect.signature(command).parameters.items():
        if isinstance(group := parameter.annotation, type) and is_dataclass(group):
            groups[name] = group
            shown += inspect.signature(group).parameters.values()
        else:
            shown.append(parameter)

    @functools.wraps(command)
    def run(**values: Any) -> None:
        gathered = {
            name: group(**{key: values.pop(key) for key in inspect.signature(group).parameters})
            for name, group in groups.items()
        }
        command(**values, **gathered)

    run.__signature__ = inspect.Signature(shown)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in shown}
    return run
