from hypothesis import given, settings
from hypothesis import strategies as st

from hostprep.node.supervisor.masking import Masker
from hostprep.node.supervisor.output import Relay


def relay(tmp_path, content, secrets=()):
    (tmp_path / "output").write_bytes(content)
    return Relay((tmp_path / "output").open("rb"), secrets).finish()


@settings(deadline=None)
@given(st.lists(st.text("ab", min_size=1, max_size=5), max_size=3), st.lists(st.text("abc", max_size=6)))
def test_masking_does_not_depend_on_where_the_stream_is_cut(secrets, chunks):
    masker = Masker(secrets)
    streamed = "".join(masker.feed(chunk) for chunk in chunks) + masker.feed("", last=True)
    assert streamed == Masker(secrets).feed("".join(chunks), last=True)
    assert not any(secret in streamed for secret in secrets)


def test_each_line_of_a_key_is_masked_on_its_own(tmp_path):
    lines = relay(tmp_path, b"[rank0] first-half\n[rank0] second-half", ["first-half\nsecond-half"])
    assert lines == ["[rank0] ***", "[rank0] ***"]


def test_a_log_gets_lines_and_few_redraws_of_a_progress_bar(tmp_path, capsys):
    lines = relay(tmp_path, b"dos\r\n\r1%\r2%\r3%\r100%\nbad \xff byte\n")
    assert lines == ["dos", "100%", "bad \ufffd byte"]
    assert capsys.readouterr().out == "dos\n1%\n100%\nbad \ufffd byte\n"


def test_all_output_is_relayed_but_little_is_kept(tmp_path, capsys):
    lines = relay(tmp_path, b"".join(b"%d\n" % number for number in range(5000)) + b"x" * 2**20 + b"\nend\n")
    assert (len(lines), max(map(len, lines)), lines[-1]) == (2000, 500, "end")
    assert capsys.readouterr().out.count("x") == 2**20


def test_long_lines_do_not_push_out_the_error_before_them(tmp_path):
    lines = relay(tmp_path, b"CUDA out of memory\n" + (b"0.5, " * 1000 + b"\n") * 1999)
    assert (lines[0], len(lines)) == ("CUDA out of memory", 2000)
