"""Recipes over https, from a server on loopback."""

import os
import re
import ssl
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import trustme

from ftpipe import InputError
from ftpipe.config.hydra_app import HydraApp
from ftpipe.config.other_trainer_names import EQUIVALENTS
from ftpipe.config.schema import GROUPS, SETTINGS
from ftpipe.config.sweep_plan import first_trial


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    pages, authority = {}, trustme.CA()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            text = pages.get(self.path.partition("?")[0])
            moved = text and text.startswith("→")
            self.send_response(302 if moved else 404 if text is None else 200)
            self.send_header("Location", text[1:] if moved else "")
            self.end_headers()
            self.wfile.write((text or "").encode())

        def log_message(self, *_):
            pass

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path(certificate := tmp_path_factory.mktemp("tls") / "authority.pem")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as running:
        running.socket = context.wrap_socket(running.socket, server_side=True)
        threading.Thread(target=running.serve_forever, daemon=True).start()
        yield f"https://127.0.0.1:{running.server_port}", pages, certificate
        running.shutdown()


@pytest.fixture
def served(server, workspace):
    address, pages, certificate = server
    os.environ.update(SSL_CERT_FILE=str(certificate), no_proxy="127.0.0.1")

    def serve(text, name="r.yaml"):
        pages[f"/{name}"] = text
        return f"+recipe={address}/{name}"

    return serve


def test_a_recipe_is_fetched_and_extends_its_neighbours_and_bundled_ones(served, composed):
    served("defaults: [llama_qlora]\nseed: 5\ndata: {path: owner/rows}", "team/base.yaml")
    served("defaults: [base]\ntrain: {lr: 1e-5}", "team/mine.yaml")
    found = composed(served("→/team/mine.yaml", "short"), "data.path=mine.jsonl")
    config = found.config
    assert (found.name, config.method.name, config.seed, config.train.lr) == ("short", "qlora", 5, 1e-5)
    assert config.data.path == "mine.jsonl"


@pytest.mark.parametrize(
    "text",
    [
        "data: {path: rows.jsonl}",
        "data: {path: /somewhere}",
        "data: {path: json}",
        "data: {path: here/rows}",
        "data: {eval_path: [{path: '../*'}]}",
        "model: {name: ~/model}",
        "model: {chat_template: notes}",
        "train: {continue_from: ./run}",
        "vars: {a: .., b: /rows}\ndata: {path: '${vars.a}${vars.b}'}",
        "defaults: ['file:///recipe.yaml']",
    ],
)
def test_it_names_no_local_file(served, refusal, write, text):
    write("here/rows/a.jsonl", "")
    assert "names no local file" in refusal(served(text))


def test_what_is_no_recipe_or_not_trusted_is_explained_without_its_secrets(served, refusal, server):
    assert "is a web page" in refusal(served("<!DOCTYPE html><p>Hello"))
    assert "is not an https address" in refusal(served(f"→{server[0].replace('https', 'http')}/r.yaml"))
    assert "redirects more than" in refusal(served("→/r.yaml"))
    message = refusal(f"+recipe={server[0]}/missing.yaml?token=secret")
    assert "answers 404" in message and "secret" not in message
    os.environ["SSL_CERT_FILE"] = os.devnull
    assert "certificate is not trusted" in refusal(served("seed: 1"))


@pytest.mark.parametrize("key", [key for key, declared in SETTINGS.items() if not declared.rules.in_recipes])
def test_a_reserved_setting_is_refused_with_its_command_line_form(refusal, write, key):
    assert refusal(f"+recipe={write('r.yaml', f'{key}: value')}").endswith(f"on the command line: {key}=value")


def test_every_setting_that_takes_free_text_has_been_judged():
    """A new one may name a program, a host or a place to write. If it does not, add it here."""
    harmless = (
        "model.name model.revision model.chat_template method.targets method.modules_to_save data.path data.split"
    )
    harmless += " data.subset data.revision data.encoding data.columns data.eval_path data.eval_split data.system vars"
    harmless += " data.template_date train.continue_from expect.data expect.eval_data expect.model expect.tokens"
    harmless += " data.filter data.template_args model.special_tokens eval.regex eval.labels"
    harmless += " objective.teacher objective.teacher_revision objective.answer_regex objective.format_regex"
    harmless += " model.added_tokens model.token_roles data.turn_end_tokens data.images_dir"
    # The first two name a function only on the command line, and the others keep the limits of the recipe.
    harmless += " eval.score objective.rewards model.recipe train.continue_recipe"
    free = {
        key
        for key, declared in SETTINGS.items()
        if declared.rules.in_recipes and re.search(r"\bstr\b", str(declared.type))
    }
    assert free == set(harmless.split())


def test_other_trainers_names_lead_to_settings_that_exist(refusal, write):
    for row in (row for rows in EQUIVALENTS.values() for row in rows):
        assert row.ours in (None, *SETTINGS, *GROUPS)
    for typed in ("gradient_accumulation_steps=4", "+train.gradient_accumulation_steps=4"):
        assert "train.batch_size is the rows of a whole optimizer step" in refusal(typed)
    assert "method.rank" in refusal(f"+recipe={write('r.yaml', 'lora_r: 8')}")


@pytest.mark.parametrize(
    "text",
    [
        "model: {recipe: near}",
        "objective: {name: distill, teacher: ./model}",
        "model: {recipe: {data: {path: rows.jsonl}}}",
        "model: {recipe: {model: {recipe: 'https://elsewhere.invalid/r.yaml'}}}",
        "hydra: {sweeper: {params: {data.path: [rows.jsonl, owner/rows]}}}",
    ],
)
def test_the_limits_of_a_url_hold_along_a_chain_and_in_a_sweep(served, write, text):
    write("rows.jsonl", "{}")
    served("data: {path: rows.jsonl}", "near.yaml")
    with pytest.raises(InputError, match="local file"):
        first_trial(HydraApp(), [served(text), *([] if "hydra" in text else ["data.path=mine.jsonl"])])
