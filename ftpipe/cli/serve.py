"""Serve a run at an OpenAI-compatible endpoint. What follows -- goes to the server's own command line."""

from ftpipe.cli.arguments import positive, run_parser
from ftpipe.commands.serve import serve
from ftpipe.exporters.programs import LOOPBACK
from ftpipe.exporters.servers import SERVERS
from ftpipe.open_model import open_run


def main(arguments: list[str]) -> int:
    parser = run_parser("serve", __doc__, "export.quantization=q4_k_m")
    parser.add_argument("--port", type=positive, default=8000, metavar="N", help="(8000)")
    parser.add_argument("--host", default=LOOPBACK, help=f"0.0.0.0 lets other machines in ({LOOPBACK})")
    parser.add_argument("--server", choices=list(SERVERS), help="the first of these that is installed, unless named")
    end = arguments.index("--") if "--" in arguments else len(arguments)
    options = parser.parse_intermixed_args(arguments[:end])
    overrides = ["device.fast_paths=false", *options.overrides]
    with open_run(options.run, overrides, ["export.quantization", "export.converter"]) as run:
        serve(run, options.server, options.host, options.port, arguments[end + 1 :])
    return 0
