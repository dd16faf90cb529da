"""Generate an answer for each row of a file, and write a copy of the file with the answers in a new column."""

from dataclasses import replace
from pathlib import Path

from ftpipe.cli.arguments import positive, subcommand_parser
from ftpipe.commands.predict import DEFAULT_LIMIT, GenerationOptions, with_labels
from ftpipe.commands.predict_file import predict_file
from ftpipe.config.overrides import key_of
from ftpipe.data.predictions.files import SUFFIXES, check_suffix
from ftpipe.data.rows.records import PREDICTION
from ftpipe.open_model import open_model
from ftpipe.pipeline.atomic_files import user_path
from ftpipe.pipeline.errors import InputError
from ftpipe.pipeline.progress import count
from ftpipe.runs.run import REPORT

_OF_THE_DATA = (
    "path split subset revision encoding columns filter broken_rows system template_args images_dir max_pixels "
    "fetch_images"
)
_READS = ("seed", "engine", "eval.score", "eval.labels", *(f"data.{name}" for name in _OF_THE_DATA.split()))


def main(arguments: list[str]) -> int:
    parser = subcommand_parser("predict", __doc__)
    parser.add_argument("model", metavar="RUN|MODEL", help="a run folder, or a model's folder or Hub id")
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="data.path=FILE, and such as device=mlx")
    parser.add_argument("--out", required=True, metavar="FILE", help=", ".join(SUFFIXES))
    parser.add_argument("--temperature", type=float, default=0.0, metavar="T", help="0 is greedy (0)")
    parser.add_argument("--samples", type=positive, default=1, metavar="N", help="answers, and rows, for each row (1)")
    longest = f"the longest answer ({DEFAULT_LIMIT}, or more for a run with longer rows)"
    parser.add_argument("--max-new-tokens", type=positive, metavar="N", help=longest)
    parser.add_argument("--column", default=PREDICTION, metavar="NAME", help=f"the new column ({PREDICTION})")
    parser.add_argument("--confidence", action="store_true", help="add the probability that each label is right")
    how = parser.add_mutually_exclusive_group()
    how.add_argument("--choice", action="store_const", const=True, help="answer with the likeliest known label")
    how.add_argument("--no-choice", action="store_const", const=False, dest="choice", help="write freely")
    options = parser.parse_intermixed_args(arguments)
    typed, out = {key_of(line) for line in options.overrides}, user_path(options.out)
    generation = GenerationOptions(options.temperature, options.samples, options.max_new_tokens)
    generation.check()
    check_suffix(out)
    if "data.path" not in typed:
        raise InputError("Name the rows to answer with data.path=FILE.")
    if out.is_dir():
        raise InputError(f"--out {out} is a folder. Name a file.")
    if "seed" in typed and not options.temperature:
        raise InputError("seed has no effect on greedy answers. Remove it, or add --temperature 1.")
    with open_model(options.model, options.overrides, _READS, needs_answers=False) as model:
        config = model.context.config
        if config.eval.score not in (None, "choice") or (config.eval.score and options.choice is False):
            raise InputError(f"eval.score={config.eval.score} has no effect here. ftpipe eval scores answers.")
        choice = bool(config.eval.score) or options.choice
        generation = with_labels(replace(generation, seed=config.seed), model, choice, confidence=options.confidence)
        if generation.labels:
            undo = " --no-choice lets it write freely." if choice is None and not options.confidence else ""
            model.context.reporter.info(
                f"Each answer is the likeliest of {count(len(generation.labels), 'label')}.{undo}"
            )
        if calibration := generation.calibration:
            model.context.reporter.info(
                f"The confidence is calibrated on {count(calibration.rows, 'row')}. "
                f"To pick a threshold, see {Path(model.name, REPORT)}."
            )
        predict_file(model, generation, out, options.column)
    return 0
