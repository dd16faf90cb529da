"""The package as users get it: installed outside the checkout, and run from an empty folder."""

import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import venv
from importlib.metadata import requires

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from tests.support import ROOT

tomllib = pytest.importorskip("tomllib", reason="reading pyproject.toml needs Python 3.11")
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
OFFLINE = ("--quiet", "--no-deps", "--no-build-isolation", "--no-index")


def call(*command, **options):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, env=environment, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture
def repository(tmp_path):
    """A commit of the working tree, so that a file which git ignores is missed here as it would be by users."""
    folder = tmp_path / "repository"
    for name in ("ftpipe", "conf", "recipes"):
        shutil.copytree(ROOT / name, folder / name)
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    call("git", "init", cwd=folder)
    call("git", "add", ".", cwd=folder)
    call("git", "-c", "user.name=test", "-c", "user.email=test@example.org", "commit", "-m", "test", cwd=folder)
    return folder


@pytest.mark.parametrize("origin", ["wheel", "git"])
@pytest.mark.slow
def test_the_installed_command_runs_from_an_empty_folder(workspace, repository, model_folder, origin):
    environment, empty = workspace / "environment", workspace / "empty"
    venv.create(environment, symlinks=True)
    (packages,) = environment.glob("lib/*/site-packages")
    # This shares the dependencies, but not the editable ftpipe: .pth files in that folder are not followed.
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    source = f"git+{repository.as_uri()}"
    if origin == "wheel":
        call(sys.executable, "-m", "build", "--no-isolation", "--outdir", workspace / "dist", repository)
        (source,) = (workspace / "dist").glob("*.whl")
    call(environment / "bin/python", "-m", "pip", "install", "--ignore-installed", *OFFLINE, source)
    shutil.rmtree(repository)
    empty.mkdir()

    command = (environment / "bin/ftpipe", "+recipe=quickstart", f"model.name={model_folder}", "device=cpu")
    assert f"{packages}/ftpipe/bundled/recipes/data/" in call(*command, "--cfg", "job", cwd=empty)
    call(*command, "train.max_steps=1", "data.eval_rows=2", "train.show_answers=0", cwd=empty)
    (run,) = (empty / "runs").glob("quickstart-*")
    assert json.loads((run / "run.json").read_text())["status"] == "done"
    assert (run / "adapter/adapter_model.safetensors").is_file()


def requirements():
    extras = [line for lines in PROJECT["optional-dependencies"].values() for line in lines]
    return [Requirement(line) for line in PROJECT["dependencies"] + extras]


@pytest.mark.slow
@pytest.mark.parametrize("version", ["2.6.0+hpu.1.21", "2.8.0a0+5228986"])
def test_pip_keeps_a_vendors_torch(workspace, version):
    (workspace / f"torch-{version}.dist-info").mkdir()
    (workspace / f"torch-{version}.dist-info/METADATA").write_text(f"Name: torch\nVersion: {version}\n")
    # With no index, pip fails if it wants any other torch than the one that it finds first.
    wanted = [sys.executable, "-m", "pip", "install", "--dry-run", "--no-index", *PROJECT["dependencies"]]
    done = subprocess.run(wanted, capture_output=True, text=True, env={**os.environ, "PYTHONPATH": str(workspace)})
    assert done.returncode == 0 and f"({version})" in done.stdout, done.stderr


def test_torch_has_no_cap():
    (torch,) = (requirement for requirement in requirements() if requirement.name == "torch")
    for version in ("2.6.0", "2.7.1+rocm6.3", "3.0"):
        assert torch.specifier.contains(version, prereleases=True)


def test_no_dependency_asks_for_a_newer_torch_than_we_do():
    for name in (Requirement(line).name for line in PROJECT["dependencies"]):
        for needed in map(Requirement, requires(name) or []):
            if needed.name == "torch" and (not needed.marker or needed.marker.evaluate({"extra": ""})):
                assert needed.specifier.contains("2.6.0"), name


def test_every_requirement_is_pinned_within_its_range():
    lines = (ROOT / "constraints.txt").read_text().splitlines()
    pins = {canonicalize_name(name): version for name, _, version in (line.partition("==") for line in lines[1:])}
    for requirement in requirements():
        assert requirement.specifier.contains(pins[canonicalize_name(requirement.name)]), requirement
    assert not any("+" in version for version in pins.values())


@pytest.mark.parametrize("name", ["transformers", "peft", "bitsandbytes", "deepspeed", "mlx-lm"])
def test_a_library_whose_private_names_are_used_is_capped_at_its_tested_minor_version(name):
    tested = Version(re.search(f"^{name}==(.+)", (ROOT / "constraints.txt").read_text(), re.MULTILINE)[1])
    ranges = [requirement.specifier for requirement in requirements() if requirement.name == name]
    assert ranges and not any(each.contains(f"{tested.major}.{tested.minor + 1}") for each in ranges)


def test_intels_deepspeed_is_never_replaced():
    (deepspeed,) = (requirement for requirement in requirements() if requirement.name == "deepspeed")
    assert deepspeed.specifier.contains("0.16.1+hpu.synapse.v1.22.0")


@pytest.mark.parametrize("python", ["3.10", "3.11", "3.12", "3.13"])
def test_each_python_has_one_range_of_transformers_and_only_the_oldest_admits_the_broken_tokenizers(python):
    ranges = [each for each in requirements() if each.name == "transformers"]
    (own,) = (each.specifier for each in ranges if each.marker.evaluate({"python_version": python}))
    assert own.contains("5.20.2") == (python == "3.10")
    assert own.contains("5.22.0") and not own.contains("5.17.0")
