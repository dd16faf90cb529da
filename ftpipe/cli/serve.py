"""Serve a run at an OpenAI-compatible endpoint. What follows -- goes to the server's own command line."""

import argparse
import os
import re
import secrets
import socket
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from ftpipe.cli.arguments import positive, run_parser
from ftpipe.commands.server_check import check_server, has_edited_template
from ftpipe.exporters.format import format_named
from ftpipe.exporters.logit_check import FAILED
from ftpipe.exporters.served_answers import ServedAnswers
from ftpipe.exporters.servers.programs import SERVERS, Served, ServerProgram
from ftpipe.exporters.settings import ExportSettings
from ftpipe.exporters.subprocesses import LOOPBACK, Server, last_lines, serving
from ftpipe.open_model import OpenRun, open_run
from ftpipe.pipeline.errors import FtpipeError, InputError
from ftpipe.runs.git_ignore import SERVER_KEY, SERVER_LOG, ignore_run
from ftpipe.runs.run import Run

# llama-server reads a comma as the end of a key.
_KEY = re.compile(r"[!-+\--~]+")


def main(arguments: list[str]) -> int:
    parser = run_parser("serve", __doc__, "export.quantization=q4_k_m")
    parser.add_argument("--port", type=positive, default=8000, metavar="N", help="(8000)")
    parser.add_argument("--host", default=LOOPBACK, help=f"0.0.0.0 lets other machines in ({LOOPBACK})")
    parser.add_argument("--server", choices=list(SERVERS), help="the first of these that is installed, unless named")
    parser.add_argument("--api-key", metavar="KEY", help=f"what clients must send (a random one, kept in {SERVER_KEY})")
    end = arguments.index("--") if "--" in arguments else len(arguments)
    options = parser.parse_intermixed_args(arguments[:end])
    # ftpipe needs these too, wherever they are typed.
    for_server = argparse.ArgumentParser("ftpipe serve", add_help=False, allow_abbrev=False)
    for name, kind in (("--api-key", str), ("--host", str), ("--port", positive)):
        for_server.add_argument(name, type=kind)
    options, more = for_server.parse_known_args(arguments[end + 1 :], options)
    if options.api_key is not None and not _KEY.fullmatch(options.api_key):
        raise InputError("--api-key must be one key of ASCII characters, with no space or comma in it.")
    overrides = ["device.fast_paths=false", *options.overrides]
    with open_run(options.run, overrides, ["export.quantization", "export.converter"]) as model:
        _serve(model, options, more)
    return 0


def _serve(model: OpenRun, options: argparse.Namespace, more: Sequence[str]) -> None:
    """Serve the model until interrupted. `more` holds extra command-line arguments for the inference server."""
    reporter, port, address = model.context.reporter, options.port, _free_address(options.host, options.port)
    program, export = _exported_for_a_server(model, options.server)
    ignore_run(model.run.path)
    own_key = options.api_key or os.environ.get(program.key_variable)
    key = own_key or _stored_key(model.run.path / SERVER_KEY)
    server = Server(program.name, port, key, {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(address, address))
    url_host = f"[{server.host}]" if ":" in server.host else server.host
    log, url = model.run.path / SERVER_LOG, f"http://{url_host}:{port}/v1"
    with TemporaryDirectory() as scratch:
        served = Served(
            name=re.sub(r"[^\w.-]+", "-", Path(model.run.name).name).strip("-.") or "model",
            export=export,
            scratch=Path(scratch),
            key=key,
            answers=ServedAnswers.of(model.prompt_format, model.run.held_labels, model.context.store),
            most_new_tokens=model.run.most_new_tokens,
            trust_remote_code=model.prompt_format.trust_remote_code,
            device=model.context.device.kind,
        )
        command, environment = program.prepare(served)
        command += ["--host", address, "--port", str(port), *more]
        reporter.info(f"Starting {program.name} on {export}. Its log is {log}.")
        with serving(server, command, environment, "/health", log, Path(scratch)) as process:
            reporter.info(check_server(model, server, served, program.format))
            model.context.model.watch.check()
            _warn_of_differences(model, served, program)
            key_code = (
                '"YOUR_KEY"' if own_key else f"open({str(model.run.path.absolute() / SERVER_KEY)!r}).read().strip()"
            )
            client = _client(served, program, url, key_code, is_chat=model.prompt_format.is_chat)
            reporter.info(f"Serving the model {served.name} at {url}. Ctrl-C stops it. A client:\n\n{client}\n")
            try:
                print(url, flush=True)
                status = process.wait()
            except KeyboardInterrupt:
                return
    raise FtpipeError(f"{program.name} ended with status {status}. It said:\n{last_lines(log.read_bytes())}")


def _warn_of_differences(model: OpenRun, served: Served, program: ServerProgram) -> None:
    reporter = model.context.reporter
    if model.run.held_labels and not program.holds_to_labels(served.answers):
        reporter.warn(f"With this chat template, {program.name} cannot be held to the labels, and may invent one.")
    if program.format == "gguf" and has_edited_template(model):
        reporter.warn(
            "model.gguf has training's chat template, and not your edited one in merged/. Another --server has that."
        )


def _stored_key(path: Path) -> str:
    """Return the run's API key, which is made once so that clients outlast a restart."""
    if not path.is_file() or not _KEY.fullmatch(key := path.read_text(errors="replace").strip()):
        path.touch(mode=0o600)
        path.write_text(key := secrets.token_hex(16))
    return key


def _client(served: Served, program: ServerProgram, url: str, key_code: str, *, is_chat: bool) -> str:
    """Return Python code that asks the server a question."""
    lines = ["from openai import OpenAI", f'client = OpenAI(base_url="{url}", api_key={key_code})']
    request = f'model="{served.name}", messages=[{{"role": "user", "content": "Your prompt"}}]'
    if not is_chat:
        request = f'model="{served.name}", prompt="The start of a text", max_tokens={served.most_new_tokens}'
        lines.append(f"print(client.completions.create({request}).choices[0].text)")
    elif served.answers.label_texts and program.gives_log_probs:
        lines.append(f"answer = client.chat.completions.create({request}, logprobs=True).choices[0]")
        lines.append("print(answer.message.content, sum(token.logprob for token in answer.logprobs.content))")
    else:
        lines.append(f"print(client.chat.completions.create({request}).choices[0].message.content)")
    return "\n".join(lines)


def _free_address(host: str, port: int) -> str:
    """Return the host's IP address, after checking that no other process is listening on the port."""
    # Otherwise another program could answer on the port and pass for our server.
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        with socket.create_server((host, port), family=family) as probe:
            return str(probe.getsockname()[0])
    except (OSError, OverflowError, TypeError) as error:
        cause = getattr(error, "strerror", None) or error
        raise InputError(
            f"Cannot listen on {host}:{port}: {str(cause).rstrip('.')}. Choose another --port or --host."
        ) from None


def _exported_for_a_server(model: OpenRun, wanted: str | None) -> tuple[ServerProgram, Path]:
    """Pick an installed server that can serve the model, export it if needed, and return both."""
    programs = [SERVERS[wanted]] if wanted else list(SERVERS.values())
    if not (installed := [each for each in programs if each.is_installed()]):
        problem = f"{wanted} is not installed. Get it" if wanted else "No server is installed. Get one"
        raise InputError(f"{problem}: {', or '.join(each.install for each in programs)}.")
    for program in installed[:-1]:
        try:
            return program, _export_for(model, program)
        except InputError as error:
            model.context.reporter.info(f"Not with {program.name}: {error}")
    return installed[-1], _export_for(model, installed[-1])


def _export_for(model: OpenRun, program: ServerProgram) -> Path:
    if obstacle := program.obstacle(model.context.model.config, model.prompt_format):
        raise InputError(obstacle)
    kind, folder = program.format, model.run.export_folder
    path, own = folder.absolute() / format_named(kind).path, Run(folder).record.get("exports", {}).get(kind)
    chosen = {key.partition(".")[2] for key in model.typed if key.startswith("export.")}
    if chosen and kind != "gguf":
        raise InputError(
            f"It loads no GGUF file, so export.{min(chosen)} has no effect. Remove it, or use llama-server."
        )
    if own and own["check"]["status"] != FAILED and path.exists() and not chosen:
        answers = ServedAnswers.of(model.prompt_format, model.run.held_labels, model.context.store)
        if set(answers.ordinary_tokens) <= set(own.get("ordinary_tokens", [])):
            return path
        model.context.reporter.info(f"A server would drop the run's added tokens from {path}, so it is written again.")
    _with_export(model, kind, chosen).export()
    return path


def _with_export(model: OpenRun, kind: str, chosen: Collection[str]) -> OpenRun:
    """Return a copy of the opened run that is configured to export only the format `kind`."""
    # GGUF defaults to 16 bits here, so that the served model answers as `ftpipe predict` does.
    config = model.context.config
    exact = {"quantization": "bf16" if model.run.record["precision"] == "bf16" else "f16"} if kind == "gguf" else {}
    settings = ExportSettings([kind], **exact | {name: getattr(config.export, name) for name in chosen})  # type: ignore[arg-type]
    return replace(model, context=replace(model.context, config=replace(config, export=settings)))
