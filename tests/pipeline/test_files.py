import errno

import pytest

from ftpipe import FtpipeError
from ftpipe.pipeline.atomic_files import replacing
from ftpipe.pipeline.errors import explain_write_failures


def test_a_failed_write_leaves_the_old_file_and_no_scratch(tmp_path):
    target = tmp_path / "result"
    target.write_text("old")
    with pytest.raises(RuntimeError), replacing(target) as scratch:
        scratch.write_text("half")
        raise RuntimeError
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


@pytest.mark.parametrize(
    ("error", "message", "status"),
    [
        (OSError(errno.ENOSPC, "No space left on device"), "The disk is full", 1),
        (Exception("I/O error: No space left on device (os error 28)"), "The disk is full", 1),
        (OSError(errno.EROFS, "Read-only file system"), "Cannot use", 2),
    ],
)
def test_write_failures_name_the_place(tmp_path, error, message, status):
    with pytest.raises(FtpipeError, match=message) as raised, explain_write_failures(tmp_path):
        raise error
    assert str(tmp_path) in str(raised.value) and raised.value.exit_status == status
