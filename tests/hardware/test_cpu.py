"""What is chosen by the kind of CPU."""

import pytest

from ftpipe.hardware import devices


@pytest.mark.parametrize(
    ("vendor", "family", "flags", "takes_onednn", "has_bf16"),
    [
        ("AuthenticAMD", 26, "avx2 avx512f avx512_bf16", True, True),
        ("AuthenticAMD", 25, "avx2 avx512f avx512_bf16", False, True),
        ("AuthenticAMD", 26, "avx2", False, False),
        ("GenuineIntel", 6, "avx2 avx512f amx_bf16", False, True),
        (None, None, None, False, False),
    ],
)
def test_only_zen_5_and_later_leave_mkl(tmp_path, monkeypatch, vendor, family, flags, takes_onednn, has_bf16):
    info = tmp_path / "cpuinfo"
    if vendor:
        info.write_text(f"processor\t: 0\nvendor_id\t: {vendor}\ncpu family\t: {family}\nflags\t\t: {flags}\n")
    monkeypatch.setattr(devices, "_CPUINFO", info)
    assert (devices.is_amd_with_full_avx512(), devices.Cpu().find().has_bf16) == (takes_onednn, has_bf16)
