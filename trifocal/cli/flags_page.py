"""Prints docs/flags.md from the commands' flags. `make docs` runs it."""

from collections.abc import Iterable, Sequence

from trifocal.cli import tgi_flags, vllm_flags
from trifocal.cli.commands import COMMANDS
from trifocal.cli.flags import Flag
from trifocal.cli.serve import SERVE
from trifocal_router.options import flag
from trifocal_router.options.spec import Group

_INTRODUCTION = """\
# Flags

<!-- Written by `make docs`, from trifocal_router/options, trifocal/cli and trifocal/vllm_arguments. Do not edit. -->

The first tables have the flags of `trifocal serve`, and name the other commands that take each. Those of one command
alone follow. [`LLM`](python.md) and [Ray Serve](deployment.md#replicas-on-ray-serve) take those of `serve` with
underscores, as in `max_pixels=65536` or `prefix_caching=False`, but for `--hostname`, `--port`, `--config`,
`--log-level` and, in `LLM`, `--graceful-termination-timeout`."""

_FURTHER_READING = {
    Group.MODEL: (
        "See the [supported families](models.md), [merging an adapter](models.md#fine-tunes), "
        "[an adapter for each request](adapters.md), "
        "[how the dtype decides a CPU's arithmetic](cpu.md#products), and "
        "[quantised models](quantization.md)."
    ),
    Group.REQUESTS: "See [sampling](http.md#chat-completions) and [thoughts](reasoning.md).",
    Group.DEVICES: "See [splitting a model](deployment.md#several-gpus).",
    Group.SCHEDULING: "See [what a GPU has left for the KV cache](deployment.md#sizing).",
    Group.MEDIA: (
        "See [each family's resolution](models.md#resolution), [video](video.md) and [fetching](images.md#urls)."
    ),
    Group.LIMITS: "See [the fixed limits](http.md#limits) and [structured output](structured.md).",
    Group.HTTP: "See [the HTTP API](http.md).",
    Group.OPERATIONS: "See [traces, logs and recovery](operations.md).",
}


def render() -> str:
    blocks = [_INTRODUCTION]
    for group in _FURTHER_READING:
        flags = [each for each in SERVE.flags if each.group is group]
        rows = [[*_cells(each), _other_commands(each)] for each in flags]
        blocks += [f"## {group}", _table(["Flag", "Default", "Meaning", "Also in"], rows), _FURTHER_READING[group]]
    for command in COMMANDS:
        own_flags = [each for each in command.flags if each.group is None]
        if own_flags:
            blocks += [f"## `trifocal {command.name}`", command.help, _flag_table(own_flags)]
    return "\n\n".join(blocks + _vllm_blocks() + _launcher_blocks()) + "\n"


def _vllm_blocks() -> list[str]:
    return [
        "## vLLM's flags",
        "Every command that runs a model [takes these too](vllm.md#launch-lines), where it has the flag that they set:",
        _table(["Flag", "Meaning"], [[_spellings(each), each.help] for each in vllm_flags.RENAMED_FLAGS]),
        "These are accepted, with a line in the log. A switch also has its `--no-` form.",
        _table(["Flags", "Why they have no effect"], _rows_by_help(vllm_flags.IGNORED_FLAGS)),
        "These are refused, unless their value asks for nothing, as `-dp 1` and `--kv-cache-dtype auto` do:",
        _table(["Flags", "What to do"], _rows_by_help(vllm_flags.REFUSED_FLAGS)),
    ]


def _rows_by_help(flags: Sequence[Flag]) -> list[list[str]]:
    spellings: dict[str, list[str]] = {}
    for each in flags:
        spellings.setdefault(each.help, []).append(_spellings(each))
    return [[", ".join(names), help_text] for help_text, names in spellings.items()]


def _launcher_blocks() -> list[str]:
    of_serve = {each.name: each for each in SERVE.flags}
    differences = [
        [_spellings(each), each.describe_default(), of_serve[each.name].describe_default()]
        for each in tgi_flags.INHERITED_FLAGS
        if each != of_serve[each.name]
    ]
    only_in_serve = ", ".join(_spellings(each) for each in SERVE.flags if each.name in tgi_flags.ONLY_IN_SERVE)
    unsupported = [[_spellings(each), each.help] for each in tgi_flags.UNSUPPORTED_FLAGS]
    return [
        "## `text-generation-launcher`",
        f"[The launcher](tgi.md#the-launcher) takes the flags of `serve`, but for vLLM's and for {only_in_serve}.",
        "These have TGI's default or spelling:",
        _table(["Flag", "The launcher", "`trifocal serve`"], differences),
        "These are its own. The first three take the place of `serve`'s:",
        _flag_table(tgi_flags.OWN_FLAGS),
        "The rest of TGI's are ignored with a warning, or refused because they would change answers:",
        _table(["Flag", "Treatment"], unsupported),
    ]


def _other_commands(given: Flag) -> str:
    return ", ".join(f"`{each.name}`" for each in COMMANDS if each is not SERVE and given in each.flags)


def _spellings(given: Flag) -> str:
    if given.is_positional:
        return f"`{given.metavar or given.name.upper()}`"
    names = [flag(given.name), *given.aliases]
    if given.can_be_negated and not given.is_hidden:
        names.append(flag(f"no_{given.name}"))
    return ", ".join(f"`{name}`" for name in names)


def _cells(given: Flag) -> list[str]:
    meaning = given.help
    if given.choices:
        meaning += " Takes " + ", ".join(f"`{choice}`" for choice in given.choices) + "."
    default = "required" if given.is_required else given.describe_default()
    return [_spellings(given), default, meaning]


def _flag_table(flags: Sequence[Flag]) -> str:
    return _table(["Flag", "Default", "Meaning"], map(_cells, flags))


def _table(headings: list[str], rows: Iterable[list[str]]) -> str:
    rule = ["---"] * len(headings)
    return "\n".join(f"| {' | '.join(cells)} |" for cells in [headings, rule, *rows])


if __name__ == "__main__":
    print(render(), end="")
