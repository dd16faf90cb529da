"""The public interface of this checkout as plain data, to be frozen or compared with a frozen one."""

import argparse
import inspect
from typing import Literal, get_args, get_origin
from unittest import mock

import ftpipe
from ftpipe.cli import main as cli
from ftpipe.config.hydra_app import HydraApp
from ftpipe.config.recipe_lookup import recipe_folders, recipe_names
from ftpipe.config.schema import GROUPS, SETTINGS, alternatives


class _Parsing(Exception):
    pass


def interface():
    app = HydraApp()
    return {
        "flags": {name or "ftpipe": _flags(_parser_of(name)) for name in ["", *cli._SUBCOMMANDS]},
        "values": {key: sorted(_values(each.type)) for key, each in SETTINGS.items()},
        "defaults": {key: each.default for key, each in SETTINGS.items()},
        "choices": {"recipe": list(recipe_names(recipe_folders(None))), **{each: app.choices(each) for each in GROUPS}},
        "python": {name: _arguments(getattr(ftpipe, name)) for name in ftpipe.__all__},
    }


def fields_of(value, prefix=""):
    """The dotted names in a record, each with its JSON type. A null says nothing of the type."""
    kind = "number" if type(value) in (int, float) else type(value).__name__
    found = {prefix} if value is None else {prefix, f"{prefix}: {kind}"}
    if isinstance(value, dict):
        return found.union(*(fields_of(each, f"{prefix}.{name}".lstrip(".")) for name, each in value.items()))
    if isinstance(value, list):
        return found.union(*(fields_of(each, f"{prefix}[]") for each in value))
    return found


def _parser_of(command):
    def stop(parser, *_):
        raise _Parsing(parser)

    with mock.patch.multiple(argparse.ArgumentParser, parse_known_args=stop, parse_known_intermixed_args=stop):
        try:
            cli.main([command or "--version"])
        except _Parsing as parsing:
            return parsing.args[0]


def _flags(parser):
    found = []
    for action in parser._actions:
        for flag in action.option_strings:
            found += [flag, *(f"{flag} {choice}" for choice in action.choices or ())]
        if isinstance(action, argparse._SubParsersAction):
            found += [f"{name} {flag}" for name, inner in action.choices.items() for flag in _flags(inner)]
    return sorted(found)


def _values(annotation):
    for option in alternatives(annotation):
        if get_origin(option) is Literal:
            yield from get_args(option)
        elif get_origin(option) is list:
            yield from (f"list of {each}" for each in _values(get_args(option)[0]))
        else:
            yield (get_origin(option) or option).__name__


def _arguments(public):
    if inspect.isclass(public) and issubclass(public, Exception):
        return [f"is {kind.__name__}" for kind in public.__mro__] + [f"exits with {public.exit_status}"]
    if inspect.isclass(public):
        members = {name: each for name, each in vars(public).items() if not name.startswith("_")}
        methods = {name: _arguments(each) for name, each in members.items() if callable(each)}
        return [*members, *(f"{name}({argument})" for name, own in methods.items() for argument in own)]
    return list(inspect.signature(public).parameters)
