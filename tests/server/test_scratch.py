import tempfile

from moe_server.scratch import scratch_folder


def test_only_a_server_s_own_leftovers_are_cleared(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    locks = {"moe-serve-notes": "", "moe-serve-config": "mine", "moe-serve-left": "moe-serve-left"}
    for name, text in locks.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / "lock").write_text(text)
    with scratch_folder() as living, scratch_folder():
        assert living.exists()
    assert {path.name for path in tmp_path.iterdir()} == {"moe-serve-notes", "moe-serve-config"}
