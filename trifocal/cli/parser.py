"""The parser of one command, which also reads a line in the ways that vLLM does."""

import argparse
import difflib
import json
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from trifocal.cli.vllm_flags import CONFIG, MODEL, VLLM_DEFAULTS
from trifocal.vllm_arguments.table import RENAMED
from trifocal.vllm_arguments.translation import Translation, translate
from trifocal_router.options import OptionError, flag

_FLAG_WORD = re.compile(r"(?P<name>--?[A-Za-z][\w-]*)(?P<keys>(\.[\w-]+)*)(=(?P<value>.*))?", re.DOTALL)
_LISTS_OF_ANY_TEXT = "--served-model-name", "--api-key", "--allowed-media-domains"


class CommandParser(argparse.ArgumentParser):
    """Parses one command's line and its --config file, with our flags or vLLM's.

    The result has only our own names. Its `translation` says what has become of vLLM's.
    """

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> tuple[Any, list[str]]:
        try:
            typed = self._given(args)
            config_file = typed.pop(CONFIG.name, None)
            from_file = self._given(self._config_words(config_file)) if config_file else {}
            translation = _translate(typed, from_file)
            if "model_id" not in translation.settings:
                self._check_no_model_was_swallowed(args)
        except OptionError as error:
            self.error(str(error))

        arguments = namespace or argparse.Namespace()
        defaults = {action.dest: action.default for action in self._actions if action.dest != "help"}
        if "model_id" in translation.given_as and "num_shard" in defaults:
            defaults |= {name: value for name, value in VLLM_DEFAULTS.items() if name in defaults}
        vars(arguments).update(defaults | self._defaults | translation.settings, translation=translation)
        return arguments, []

    def _given(self, words: Sequence[str]) -> dict[str, Any]:
        """Return the values of only those flags that the words have."""
        without_defaults = argparse.Namespace(**{action.dest: None for action in self._actions})
        parsed, unknown = super().parse_known_args(self._in_plain_form(words), without_defaults)
        if unknown:
            raise OptionError(self._refusal_of(unknown))
        given = {name: value for name, value in vars(parsed).items() if value is not None}
        if MODEL.name in given:
            model = given.pop(MODEL.name)
            if given.setdefault("model", model) != model:
                raise OptionError(f"two models are named, {model!r} and {given['model']!r}")
        return {name: value for name, value in given.items() if name not in self._defaults}

    def _check_no_model_was_swallowed(self, words: Sequence[str]) -> None:
        """Refuse `--api-key KEY MODEL`: the model would be a second key, and the default model would be served."""
        plain = self._in_plain_form(words)
        for name, first, second in zip(plain, plain[1:], plain[2:], strict=False):
            if name in _LISTS_OF_ANY_TEXT and not (first.startswith("-") or second.startswith("-")):
                raise OptionError(f"{name} takes all the words after it, so name the model first")

    def _in_plain_form(self, words: Sequence[str]) -> list[str]:
        """Write `--some_flag` with dashes, and `--flag.key value` as `--flag={"key": value}`."""
        plain = []
        remaining = iter(words)
        for word in remaining:
            match = _FLAG_WORD.fullmatch(word)
            name = match["name"].replace("_", "-") if match else ""
            if not match or name not in self._option_string_actions:
                plain.append(word)
            elif match["keys"]:
                value = next(remaining, None) if match["value"] is None else match["value"]
                if value is None:
                    raise OptionError(f"{word} needs a value")
                plain.append(f"{name}={_nested_json(match['keys'].split('.')[1:], value)}")
            else:
                plain.append(name + word[len(name) :])
        return plain

    def _config_words(self, file: str) -> list[str]:
        """Return the words that a file of flags stands for."""
        try:
            loaded = yaml.safe_load(Path(file).expanduser().read_bytes())
            config = json.loads(json.dumps(loaded or {}, default=str))  # so that dates are text
        except (OSError, TypeError, ValueError, yaml.YAMLError) as error:
            raise OptionError(f"--config cannot be read: {' '.join(str(error).split())}") from None
        if not isinstance(config, dict) or CONFIG.name in config:
            raise OptionError("--config must map other flags' names to their values, as in `max-model-len: 8192`")

        words = []
        for key, value in config.items():
            name, dot, keys = key.partition(".")
            action = self._option_string_actions.get(flag(name))
            if action is None:
                raise OptionError(f"in {file}, {self._refusal_of([flag(name)])}")
            if value is None:
                continue
            if action.nargs == 0:
                words += self._switch_words(name, value)
            elif action.nargs == "+" and isinstance(value, list):
                words += [f"{flag(name)}={_as_text(item)}" for item in value]
            else:
                words.append(f"{flag(name)}{dot}{keys}={_as_text(value)}")
        return words

    def _switch_words(self, name: str, value: Any) -> list[str]:
        if not isinstance(value, bool):
            raise OptionError(f"in --config, `{name}` must be true or false, not {value!r}")
        word = flag(name if value else f"no_{name}")
        return [word] if word in self._option_string_actions else []

    def _refusal_of(self, unknown: list[str]) -> str:
        flags = [word.partition("=")[0] for word in unknown if word.startswith("-")]
        if not flags:
            return f"unrecognized arguments: {' '.join(unknown)}"
        return "\n".join(f"there is no flag {name}; {self._advice_on(name)}" for name in flags)

    def _advice_on(self, unknown: str) -> str:
        name = unknown.partition(".")[0].replace("_", "-")
        longer = [known for known in self._option_string_actions if known.startswith(name)]
        similar = longer[:1] or difflib.get_close_matches(name, self._option_string_actions, n=1, cutoff=0.8)
        return f"did you mean {similar[0]}?" if similar else "--help lists them"


def _translate(typed: dict[str, Any], from_file: dict[str, Any]) -> Translation:
    """Translate a command line and its file of flags. The line wins, by whichever name each sets an option."""
    overruled = {_option_of(name) for name in typed}
    kept = {name: value for name, value in from_file.items() if _option_of(name) not in overruled}
    return translate(kept | typed, flag)


def _option_of(name: str) -> str:
    return RENAMED[name].option if name in RENAMED else name


def _nested_json(keys: list[str], text: str) -> str:
    value: Any = text
    with suppress(ValueError):
        value = json.loads(text)
    for key in reversed(keys):
        value = {key: value}
    return json.dumps(value)


def _as_text(value: Any) -> str:
    return json.dumps(value) if isinstance(value, dict | list | bool) else str(value)
