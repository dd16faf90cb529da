"""Whole runs that export GGUF: what is refused before training, and other families through a converter."""

import os
from pathlib import Path

import gguf
import pytest

from ftpipe import FtpipeError, InputError
from tests.data.labelling import trl_template
from tests.exporters.gguf_support import save_model, sentencepiece
from tests.support import CHATML, tiny_model

# A stand-in that takes the arguments of llama.cpp's script, and keeps what it was given.
CONVERTER = """
import argparse, shutil
from pathlib import Path
parser = argparse.ArgumentParser()
for name in ("model", "--outfile", "--outtype"):
    parser.add_argument(name)
options = parser.parse_args()
shutil.copytree(options.model, "given", dirs_exist_ok=True)
Path("given/type").write_text(options.outtype)
shutil.copy("ready.gguf", options.outfile)
"""


def never_trained(pipeline):
    return not list(pipeline.folder.rglob("metrics.jsonl"))


def test_what_cannot_become_gguf_is_refused_before_training(pipeline):
    tiny_model("gpt", "gpt2")
    save_model(Path("spaced"), sentencepiece("always", trl_template("mistral_v3")))
    Path("counting.jinja").write_text(CHATML.replace("message.role + ", "message.role + loop.index | string + "))
    os.environ["PATH"] = ""
    for overrides, message in {
        "model.name=gpt export.formats=[gguf]": "its family is gpt2.*export.converter",
        "model.name=spaced export.formats=[gguf]": "adds a space after some of the template's tokens",
        "model.chat_template=counting.jinja export.formats=[ollama]": "cannot be rewritten for Ollama",
        "export.formats=[gguf] export.quantization=q4_k_m": "needs llama-quantize",
        "export.formats=[gguf] export.converter=missing.py": "is not a file",
        "export.quantization=f16": "no effect without gguf",
    }.items():
        with pytest.raises(InputError, match=message):
            pipeline.run(*overrides.split())
    assert never_trained(pipeline)


@pytest.mark.shows("export.converter")
def test_a_converter_gets_the_merged_model_with_its_tokenizer_files(trained, pipeline):
    family = tiny_model("phi", "phi3")
    (family / "tokenizer.model").write_bytes(b"pieces")
    Path("convert.py").write_text(CONVERTER)
    os.environ["PATH"] = ""
    settings = (
        "model.name=phi",
        "export.formats=[merged,gguf]",
        "export.converter=convert.py",
        "device.fast_paths=false",
    )
    with pytest.raises(FtpipeError, match=r"(?s)convert.py failed with status 1.*ready.gguf"):
        trained(*settings, "output=out")
    assert Path("out/adapter/adapter_model.safetensors").exists() and not Path("out/model.gguf").exists()

    Path("ready.gguf").write_bytes(gguf.GGUF_MAGIC.to_bytes(4, "little"))
    run = trained(*settings, "output=out")
    assert run.executed == ["export"] and Path("out/model.gguf").read_bytes() == b"GGUF"
    assert Path("given/model.safetensors").read_bytes() == Path("out/merged/model.safetensors").read_bytes()
    assert (Path("given/tokenizer.model").read_bytes(), Path("given/type").read_text()) == (b"pieces", "q8_0")
    assert run.record["exports"]["gguf"]["check"]["status"] == "not run"
