"""Serve a run at an OpenAI-compatible endpoint. What follows -- goes to the server's own command line."""

import re
import socket
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from ftpipe.cli.arguments import positive, run_parser
from ftpipe.exporters.format import format_named
from ftpipe.exporters.inference_servers import SERVERS, Served
from ftpipe.exporters.logit_check import FAILED
from ftpipe.exporters.settings import ExportSettings
from ftpipe.exporters.subprocesses import LOOPBACK, Server, last_lines, serving
from ftpipe.open_model import OpenRun, open_run
from ftpipe.pipeline.errors import FtpipeError, InputError
from ftpipe.runs.run import Run
from ftpipe.stages.preflight import check_exports, check_template

_LOG = "serve.log"


def main(arguments: list[str]) -> int:
    parser = run_parser("serve", __doc__, "export.quantization=q4_k_m")
    parser.add_argument("--port", type=positive, default=8000, metavar="N", help="(8000)")
    parser.add_argument("--host", default=LOOPBACK, help=f"0.0.0.0 lets other machines in ({LOOPBACK})")
    parser.add_argument("--server", choices=list(SERVERS), help="the first of these that is installed, unless named")
    end = arguments.index("--") if "--" in arguments else len(arguments)
    options = parser.parse_intermixed_args(arguments[:end])
    overrides = ["device.fast_paths=false", *options.overrides]
    with open_run(options.run, overrides, ["export.quantization", "export.converter"]) as model:
        _serve(model, options.server, options.host, options.port, arguments[end + 1 :])
    return 0


def _serve(model: OpenRun, wanted: str | None, host: str, port: int, more: Sequence[str]) -> None:
    """Serve the model until interrupted. `more` holds extra command-line arguments for the inference server."""
    reporter, prompt_format, address = model.context.reporter, model.prompt_format, _free_address(host, port)
    if not address.startswith("127.") and address != "::1":
        reporter.warn(f"Whoever can reach {host}:{port} can use the model: the server asks for no key unless told to.")
    program, export = _exported_for_a_server(model, wanted)
    name = re.sub(r"[^\w.-]+", "-", Path(model.run.name).name).strip("-.") or "model"
    server = Server(program, port, host={"0.0.0.0": "127.0.0.1", "::": "::1"}.get(address, address))
    url_host = f"[{server.host}]" if ":" in server.host else server.host
    log, url = model.run.path / _LOG, f"http://{url_host}:{port}/v1"
    with TemporaryDirectory() as scratch:
        stops = prompt_format.token_names(prompt_format.stop_token_ids)
        header = prompt_format.chat.answer_header if prompt_format.is_chat else ""
        trusts_code, device = prompt_format.trust_remote_code, model.context.device.kind
        served = Served(name, export, Path(scratch), prompt_format.markup, stops, header, trusts_code, device)
        command = SERVERS[program].command(served)
        command += ["--host", address, "--port", str(port), *more]
        reporter.info(f"Starting {program} on {export}. Its log is {log}.")
        with serving(server, command, SERVERS[program].environment(), "/health", log, Path(scratch)) as process:
            route = "" if prompt_format.is_chat else " It was trained on raw text, so use /v1/completions."
            reporter.info(f"Serving the model {name} at {url}.{route} Ctrl-C stops it.")
            print(url, flush=True)
            try:
                status = process.wait()
            except KeyboardInterrupt:
                return
    raise FtpipeError(f"{program} ended with status {status}. It said:\n{last_lines(log.read_bytes())}")


def _free_address(host: str, port: int) -> str:
    """Return the host's IP address, after checking that no other process is listening on the port."""
    # Otherwise another program could answer on the port and pass for our server.
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        with socket.create_server((host, port), family=family) as probe:
            return str(probe.getsockname()[0])
    except (OSError, OverflowError, TypeError) as error:
        cause = getattr(error, "strerror", None) or error
        raise InputError(f"Cannot listen on {host}:{port}: {cause}. Choose another --port or --host.") from None


def _exported_for_a_server(model: OpenRun, wanted: str | None) -> tuple[str, Path]:
    """Pick an installed inference server, export the model if needed, and return (server name, export path)."""
    names = [wanted] if wanted else list(SERVERS)
    if not (installed := [name for name in names if SERVERS[name].is_installed()]):
        raise InputError(f"No server is installed. Get one: {', or '.join(SERVERS[name].install for name in names)}.")
    for name in installed:
        kind, folder = SERVERS[name].format, model.run.export_folder
        path, own = folder.absolute() / format_named(kind).path, Run(folder).record.get("exports", {}).get(kind)
        chosen = {key.partition(".")[2] for key in model.typed if key.startswith("export.")}
        if own and own["check"]["status"] != FAILED and path.exists() and not chosen:
            return name, path
        exporting = _with_export(model, kind, chosen)
        try:
            check_exports(exporting.context, folder)
            check_template(exporting.context, model.prompt_format)
        except InputError as error:
            if name == installed[-1]:
                raise
            model.context.reporter.info(f"Not with {name}: {error}")
        else:
            exporting.export()
            return name, path
    raise AssertionError("The last server is returned, or its refusal raised.")


def _with_export(model: OpenRun, kind: str, chosen: Collection[str]) -> OpenRun:
    """Return a copy of the opened run that is configured to export only the format `kind`."""
    # GGUF defaults to 16 bits here, so that the served model answers as `ftpipe predict` does.
    config = model.context.config
    exact = {"quantization": "bf16" if model.run.record["precision"] == "bf16" else "f16"} if kind == "gguf" else {}
    settings = ExportSettings([kind], **exact | {name: getattr(config.export, name) for name in chosen})  # type: ignore[arg-type]
    return replace(model, context=replace(model.context, config=replace(config, export=settings)))
