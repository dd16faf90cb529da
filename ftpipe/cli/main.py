"""The `ftpipe` command: parsing, Hydra's --cfg and --info, and turning failures into exit statuses."""

import errno
import gc
import importlib
import io
import os
import signal
import sys
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

import yaml

from ftpipe.cli.arguments import Parser
from ftpipe.commands.run import make_display, resolve_chain, run_composed
from ftpipe.config.compose import compose, for_hydra
from ftpipe.config.hydra_app import HydraApp, add_config_flags
from ftpipe.config.overrides import parse_overrides
from ftpipe.config.recipe_lookup import recipe_names
from ftpipe.config.schema import GROUPS, LINKS
from ftpipe.config.sweep_plan import first_trial, holds_a_sweep
from ftpipe.distributed.external_launch import dismiss, external_ranks, follow, is_follower
from ftpipe.distributed.rpc import ExitStatus
from ftpipe.models.library_setup import quiet_libraries
from ftpipe.pipeline.errors import NO_ROOM, FtpipeError, InputError, Interrupted, did_you_mean, explain_write_failures
from ftpipe.pipeline.package_versions import package_versions
from ftpipe.pipeline.setting_declarations import nested, values_in_effect
from ftpipe.reports.console import Display
from ftpipe.runs.settings import Config

_USAGE = """ftpipe [+recipe=NAME|PATH|URL] [group=choice] [key=value ...]   run, reuse or resume
       ftpipe -m train.lr=1e-4,3e-4 ...            sweep
       ftpipe plan ... [--json]                    what would run, and its memory, disk and time
       ftpipe inspect ... [--json]                 the data as the model will see it
       ftpipe chat RUN [--compare]                 talk to the tuned model
       ftpipe eval RUN... [data.path=...]          score runs beside their base and each other
       ftpipe predict RUN data.path=F --out G      answer each row of a file
       ftpipe serve RUN [--port N]                 start an OpenAI-compatible server
       ftpipe export RUN export.formats=[gguf]     export again, without the data
       ftpipe continue RUN train.max_steps=300     train further
       ftpipe share RUN                            print a recipe that reproduces the run
       ftpipe import FILE                          turn another trainer's config into a recipe
       ftpipe runs [DIR] [--json]                  rank runs by held-out loss or score
       ftpipe recipes                              list the recipes
       ftpipe cache ls|gc                          show or free the cache's space
       ftpipe doctor                               check this machine's devices"""
# These have a module of their name in this package, with a function `main`.
_MODULES = "plan", "chat", "eval", "predict", "serve", "share", "recipes", "cache", "doctor"
# Each subcommand's module, and its function there.
_SUBCOMMANDS = {
    **{name: (name, "main") for name in _MODULES},
    "export": ("finished_runs", "export"),
    "runs": ("finished_runs", "runs"),
    "continue": ("finished_runs", "continue_"),
    "import": ("import_config", "main"),
}
_INSPECT_HELP = """usage: ftpipe inspect [+recipe=NAME] [key=value ...] [--json] [--config-dir DIR] [--config-name NAME]
       ftpipe inspect RUN

Show the data as the model will see it: the first rows with their trained tokens marked, the rows' lengths, and what
is dropped or not used. It lists duplicates, prompts with different labels, and labels that differ only in spelling.
It takes a run's settings, loads no weights and trains nothing. Once a classifier has been trained on the data, it
also lists the labels that the model doubts. For a RUN, it prints only those two lists, as the run recorded them.

options:
  --json   print a line of tokens and labels for each sequence

example:
  ftpipe inspect data.path=mine.jsonl model.name=Qwen/Qwen2.5-0.5B-Instruct"""
_EXAMPLES = """examples:
  ftpipe +recipe=quickstart
  ftpipe data.path=mine.jsonl model.name=Qwen/Qwen2.5-0.5B-Instruct train.epochs=3
  ftpipe --cfg job          (lists every setting)"""


def entry_point() -> NoReturn:
    # Outside the training loop, which saves first, SIGTERM ends a run as Ctrl-C does.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    # With stdout closed, a write then fails as any other does, and a run that prints nothing there goes on.
    sys.stdout = sys.stdout or open(os.open(os.devnull, os.O_RDONLY), "w")  # noqa: SIM115, PTH123
    for stream in (sys.stdin, sys.stdout):
        # A file or a pipe is UTF-8 under any locale. A terminal gets escapes for what it cannot show, as on stderr.
        if isinstance(stream, io.TextIOWrapper) and not stream.isatty():
            stream.reconfigure(encoding="utf-8", errors="surrogateescape")
        elif isinstance(stream, io.TextIOWrapper) and stream is sys.stdout:
            stream.reconfigure(errors="backslashreplace")
    status = follow() if is_follower() else main(sys.argv[1:], owns_process=True)
    dismiss(ExitStatus(status))
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except OSError:
            # Its reader is gone. Python would try again on exit, and change the status.
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
    # Else the interpreter spends over a second on collecting torch's objects as it ends.
    gc.freeze()
    sys.exit(status)


def main(arguments: Sequence[str], *, owns_process: bool = False) -> int:
    """Run a command and return its exit status. `owns_process` allows permanent changes to global state."""
    try:
        status = _dispatch(list(arguments), owns_process)
        sys.stdout.flush()
        return status
    except FtpipeError as error:
        Display().error(str(error))
        return error.exit_status
    except KeyboardInterrupt as stop:
        Display().info(str(stop) if isinstance(stop, Interrupted) else "Stopped. Run the same command to continue.")
        return 130
    except BrokenPipeError:
        # A reader of stdout, such as `head`, has seen enough.
        return 0
    except OSError as error:
        # Failures of the cache and the run folder have been explained further down, so one without a file is stdout's.
        if not (error.filename or error.errno in (*NO_ROOM, errno.EBADF)):
            raise
        Display().error(f"Cannot use {error.filename or 'the standard output'}: {error.strerror}.")
        return 1


def _dispatch(arguments: list[str], owns_process: bool) -> int:
    if sys.getfilesystemencoding() == "ascii" and not "".join(arguments).isascii():
        raise InputError("The command has characters that this ASCII locale cannot read. Put PYTHONUTF8=1 before it.")
    if arguments and arguments[0] in _SUBCOMMANDS:
        module, function = _SUBCOMMANDS[arguments[0]]
        return int(getattr(importlib.import_module(f"ftpipe.cli.{module}"), function)(arguments[1:]))
    inspecting = arguments[:1] == ["inspect"]
    if arguments and arguments[0].isalpha() and not inspecting and arguments[0] != "help":
        known = ["inspect", *_SUBCOMMANDS]
        raise InputError(
            f"There is no command {arguments[0]}.{did_you_mean(arguments[0], known)} To train, give settings alone, "
            "as key=value: ftpipe data.path=mine.jsonl. See ftpipe --help."
        )
    parser = _parser()
    if inspecting and {"-h", "--help"} & {*arguments}:
        print(_INSPECT_HELP)
        return 0
    options = parser.parse_intermixed_args(arguments[1:] if inspecting else arguments)
    app = HydraApp(options.config_dir, options.config_name)
    if options.json and not inspecting:
        raise InputError("--json belongs to ftpipe plan and inspect. A run's record is in its run.json.")
    if options.multirun and (inspecting or options.cfg or options.info):
        raise InputError("-m runs a sweep, and cannot be combined with inspect, --cfg or --info.")
    if options.package and not options.cfg:
        raise InputError(f"--package picks a part of what --cfg prints. Write --cfg job --package {options.package}.")
    if options.help or arguments in ([], ["help"]):
        print(_help(parser, app))
        return 0 if arguments else 2
    if options.version:
        print(f"ftpipe {package_versions()['ftpipe']}")
    elif options.shell_completion:
        app.complete(options.overrides)
    elif options.hydra_help:
        app.show_help(parser, options)
    elif options.cfg or options.info:
        _show_config(app, options)
    elif inspecting:
        _inspect(app, options, owns_process)
    elif options.multirun or holds_a_sweep(app, options.overrides):
        return _sweep(options.overrides, app)
    else:
        composed = compose(app, options.overrides)
        if owns_process and not (composed.config.trains or composed.earlier):
            _do_without_torch(composed.config)
        run_composed(composed)
    return 0


def _inspect(app: HydraApp, options: Namespace, owns_process: bool) -> None:
    from ftpipe.cli.inspect import inspect, inspect_run
    from ftpipe.runs.run import Run

    if len(options.overrides) == 1 and not options.json and Run.exists(options.overrides[0]):
        inspect_run(options.overrides[0])
        return
    *_, (composed, _) = resolve_chain(first_trial(app, options.overrides))
    if owns_process:
        _do_without_torch(composed.config)
    with quiet_libraries(verbose=composed.config.log_level == "debug"), explain_write_failures(Path.cwd()):
        inspect(composed, make_display(composed), options.json)


def _sweep(overrides: list[str], app: HydraApp) -> int:
    from ftpipe.cli.finished_runs import show_ranking
    from ftpipe.commands.sweep import run_sweep

    results, ranking = run_sweep(overrides, app)
    if ranking:
        show_ranking(ranking, "sweep.html", Display())
    if failed := sum(bool(result.status) for result in results):
        Display().error(f"{failed} of {len(results)} trials failed.")
    return max((result.status for result in results), default=0)


def _do_without_torch(config: Config) -> None:
    """Block torch's import in a process that only tokenizes. transformers would load it, doubling the run time."""
    if not config.model.trust_remote_code and external_ranks() == 1:
        # Python's own way to mark a module as absent.
        sys.modules.setdefault("torch", None)  # type: ignore[arg-type]


def _parser() -> Parser:
    parser = Parser("ftpipe", _USAGE, "make for fine-tuning language models.", add_help=False, allow_abbrev=False)
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="a setting, a group's choice or a recipe")
    parser.add_argument("-h", "--help", action="store_true", help="show this help")
    parser.add_argument("--hydra-help", action="store_true", help="show Hydra's flags, launchers and sweepers")
    parser.add_argument("--version", action="store_true", help="show ftpipe's version")
    parser.add_argument("-m", "--multirun", action="store_true", help="run every combination of the listed values")
    showing = parser.add_mutually_exclusive_group()
    showing.add_argument("-c", "--cfg", choices=["job", "hydra", "all"], help="print the composed config and stop")
    topics = ["all", "config", "defaults", "defaults-tree", "plugins", "searchpath"]
    showing.add_argument("-i", "--info", nargs="?", const="all", choices=topics, help="print how Hydra composes it")
    parser.add_argument("-p", "--package", metavar="KEY", help="with --cfg: print only this part, such as method")
    parser.add_argument("--resolve", action="store_true", help="with --cfg: fill in Hydra's own interpolations too")
    add_config_flags(parser)
    parser.add_argument(
        "-sc", "--shell-completion", action="store_true", help='for bash: eval "$(ftpipe -sc install=bash)"'
    )
    parser.add_argument("--json", action="store_true", help="with inspect: one line of tokens per sequence")
    return parser


def _help(parser: Parser, app: HydraApp) -> str:
    choices = {"+recipe": recipe_names(app.recipes.folders), **{name: app.choices(name) for name in GROUPS}}
    groups = "\n".join(f"  {name + '=':<12}{', '.join(options)}" for name, options in choices.items())
    return f"{parser.format_help()}\nchoices:\n{groups}\n\n{_EXAMPLES}"


def _show_config(app: HydraApp, options: Namespace) -> None:
    """Print what --cfg or --info asks for, using the config that ftpipe would run."""
    typed = parse_overrides(options.overrides, app.parser, sweep=False)
    composed = first_trial(app, [each.line for each in typed if options.cfg == "job" or not each.is_for_hydra])
    make_display(composed)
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
