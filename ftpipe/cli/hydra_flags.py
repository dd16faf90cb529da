"""Hydra's --cfg and --info, showing the config that ftpipe would run."""

from argparse import Namespace
from typing import Any

import yaml

from ftpipe.commands.run import announced
from ftpipe.config.compose import for_hydra
from ftpipe.config.hydra_app import HydraApp
from ftpipe.config.overrides import parse_overrides
from ftpipe.config.schema import LINKS
from ftpipe.config.sweep import first_trial
from ftpipe.pipeline.errors import InputError, did_you_mean
from ftpipe.pipeline.settings import nested, values_in_effect


def show_config(app: HydraApp, options: Namespace) -> None:
    typed = parse_overrides(options.overrides, app.parser, sweep=False)
    composed = first_trial(app, [each.line for each in typed if options.cfg == "job" or not each.is_for_hydra])
    announced(composed)
    values = values_in_effect(composed.config)
    if composed.link:
        values |= {composed.link[0]: composed.link[1], LINKS[composed.link[0]]: None}
    job = nested(values)
    # Hydra does not read recipes, so it is told which presets they picked.
    lines = [f"{group}={choice}" for group, choice in composed.choices.items()]
    kept = [each for each in typed if each.is_for_hydra or not each.parsed.is_delete()]
    lines += [line for each in kept if (line := for_hydra(app, each)) not in lines]
    if options.info in ("all", "config"):
        if options.info == "all":
            app.show_info("plugins", lines)
        for topic in ("searchpath", "defaults-tree", "defaults"):
            app.show_info(topic, lines)
        print("\nConfig\n******")
        _print(job, None)
    elif options.info:
        app.show_info(options.info, lines)
    else:
        hydra = {} if options.cfg == "job" else {"hydra": app.hydra_settings(lines, resolve=options.resolve)}
        _print(hydra if options.cfg == "hydra" else hydra | job, options.package)


def _print(tree: Any, package: str | None) -> None:
    if package and package != "_global_":
        for name in package.split("."):
            known = tree if isinstance(tree, dict) else {}
            if name not in known:
                raise InputError(f"--package {package}: this config has no {name} there.{did_you_mean(name, known)}")
            tree = tree[name]
        if not isinstance(tree, dict | list):
            print("null" if tree is None else tree)
            return
        print(f"# @package {package}")
    print(yaml.safe_dump(tree, sort_keys=False, allow_unicode=True), end="")
