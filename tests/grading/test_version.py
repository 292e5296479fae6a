from gpro_data.grading import grader_version, version


def test_the_version_follows_the_source(tmp_path, monkeypatch):
    monkeypatch.setattr(version, "__file__", str(tmp_path / "version.py"))

    def version_of(source):
        (tmp_path / "rules.py").write_bytes(source)
        return grader_version.__wrapped__()

    assert version_of(b"a = 1\n") == version_of(b"a = 1\r\n") != version_of(b"a = 2\n")
