"""`ftpipe doctor` is the short form of these cases, for users who have a card and no clone."""

import pytest

from tests.cli.test_doctor import verdicts


@pytest.mark.thorough
def test_doctor_passes(card, pipeline, as_users_start, record_property):
    done = pipeline.command("doctor", fresh=True)
    assert done.returncode == 0 and not done.stderr, done.stdout + done.stderr
    found = verdicts(done.stdout)
    assert len(found) >= 11 and {(kind, result) for kind, _, result, _ in found} == {(card.kind, "ok")}
    record_property("figure", done.stdout.splitlines()[-1])
