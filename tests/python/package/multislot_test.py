import gzip

import numpy as np
import pytest

from blockmap import BadInput, multislot

SLOTS = {"id": ("int64", 1), "note": None, "words": "int64", "dense": ("float32", 2)}


def samples_of(batches):
    found = []
    for batch in batches:
        words = np.split(batch["words"].values, batch["words"].offsets[1:])
        for parts in zip(batch["id"], words, batch["dense"], strict=True):
            found.append([part.tolist() for part in parts])
    return found


def text_and_samples(ids):
    lines, samples = [], []
    for id_ in ids:
        dice = np.random.default_rng(id_)
        signs = dice.integers(2**64, size=id_ % 4, dtype="u8") >> np.uint64(id_ % 64)
        dense = (dice.normal(size=2) * 10.0 ** (id_ % 17 - 8)).astype("f")
        lines.append(" ".join(map(str, [1, id_, 1, "é?", len(signs), *signs, 2, *dense])) + "\n")
        samples.append([[id_], signs.view("i8").tolist(), dense.tolist()])
    return "".join(lines).encode(), samples


@pytest.mark.parametrize("piece_bytes", [1, 300, 1 << 19])
def test_each_sample_is_read_once_in_order_however_many_share(piece_bytes, tmp_path, monkeypatch):
    monkeypatch.setattr(multislot, "_PIECE_BYTES", piece_bytes)
    want, files = [], {"a": range(70), "empty": (), "b.gz": range(70, 90), "c": range(90, 131)}
    for name, ids in files.items():
        text, samples = text_and_samples(ids)
        (tmp_path / name).write_bytes(gzip.compress(text) if name == "b.gz" else text.rstrip())
        want += samples
    paths = [tmp_path / name for name in files]
    for count in (1, 3, 200):
        shares = [list(multislot.read(paths, SLOTS, 8, share=(n, count))) for n in range(count)]
        assert samples_of(batch for share in shares for batch in share) == want
        assert {len(batch["id"]) for share in shares for batch in share[:-1]} <= {8}
        assert max(len(samples_of(share)) for share in shares) <= len(want) / count + 20


def test_a_cut_at_every_byte_loses_and_repeats_nothing(tmp_path):
    text, want = text_and_samples(range(4))
    (tmp_path / "a").write_bytes(text)
    shares = (
        multislot.read(tmp_path / "a", SLOTS, 1, share=(n, len(text))) for n in range(len(text))
    )
    assert samples_of(batch for share in shares for batch in share) == want


def own_ids(path):
    return [sample[0][0] for sample in samples_of(multislot.read(path, SLOTS, 4))]


def test_the_default_share_is_the_trainers_own(tmp_path, monkeypatch):
    (tmp_path / "a").write_bytes(b"".join(b"1 %d 0 0 2 0 0\n" % n for n in range(6)))
    assert own_ids(tmp_path / "a") == [0, 1, 2, 3, 4, 5]
    monkeypatch.setenv("PADDLE_PSERVERS_IP_PORT_LIST", "127.0.0.1:6170")
    monkeypatch.setenv("PADDLE_TRAINERS_NUM", "3")
    monkeypatch.setenv("PADDLE_TRAINER_ID", "1")
    assert own_ids(tmp_path / "a") == [2, 3]


def test_signs_keep_their_bits(tmp_path):
    signs = [0, 2**63 - 1, 2**63, 2**64 - 1, -1, -(2**63), "007"]
    signs += [10**digits - less for digits in range(1, 20) for less in (0, 1)]
    (tmp_path / "a").write_text(" ".join(map(str, [len(signs), *signs])))
    (batch,) = multislot.read(tmp_path / "a", {"signs": "int64"}, 5)
    assert batch["signs"].values.dtype == "int64"
    assert batch["signs"].values.view("u8").tolist() == [int(sign) % 2**64 for sign in signs]


@pytest.mark.parametrize(
    "change",
    [
        lambda text: b"\xef\xbb\xbf" + text.replace(b"\n", b"\r\n"),
        lambda text: b"\n \n" + text.replace(b"\n", b"\t\n\n"),
        lambda text: text.replace(b" ", b" \t"),
    ],
)
def test_spaces_and_marks_change_nothing(change, tmp_path):
    text, want = text_and_samples(range(5))
    (tmp_path / "a").write_bytes(change(text))
    assert samples_of(multislot.read(str(tmp_path / "a"), SLOTS, 2)) == want


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("1 5 0 0", "it ends before the slot 'dense'"),
        ("1 5 0 9 1 2 0 0", "it ends inside the slot 'words', whose count is 9"),
        ("1 5 0 0 2 0 0 1", "it goes on after the last slot, 'dense', with '1'"),
        ("1 5 0 0 3 0 0 0", "the slot 'dense' has the count 3, not 2"),
        ("click:1 a:5", "the slot 'id' has 'click:1' for a count"),
        ("1 5 0 -1 2 0 0", "the slot 'words' has '-1' for a count"),
        *(
            (f"1 5 0 1 {word} 2 0 0", f"'{word}' in 'words' is no 64-bit integer")
            for word in (
                2**64,
                10**20,
                10**24,
                -(2**63) - 1,
                "1.0",
                "-",
                "1e5",
                "x" + "1" * 18,
                "1:",
            )
        ),
        *(
            (f"1 5 0 0 2 0 {word}", f"'{word[:40]}' in 'dense' is no finite float32")
            for word in ("0,5", "nan", "1e39", "1_0", "1.2.3", "0" * 64 + "1")
        ),
    ],
)
def test_a_bad_line_is_named(line, cause, tmp_path, monkeypatch):
    monkeypatch.setattr(multislot, "_PIECE_BYTES", 200)
    good = b"1 5 0 0 2 0 0\n"
    (tmp_path / "a").write_bytes(good * 80 + b"\n" + line.encode() + b"\n" + good)
    with pytest.raises(BadInput) as caught:
        list(multislot.read(tmp_path / "a", SLOTS, 8, share=(1, 2)))
    assert str(caught.value) == f"'{tmp_path}/a', line 82: {cause}"


def test_bad_files_and_arguments_are_named(tmp_path, monkeypatch):
    monkeypatch.setattr(multislot, "_MOST_LINE_BYTES", 1 << 20)
    (tmp_path / "cut.gz").write_bytes(gzip.compress(b"1 5\n" * 9)[:-9])
    (tmp_path / "bad.gz").write_bytes(gzip.compress(b"1 5\n1 x\n"))
    (tmp_path / "long").write_bytes(b"1" * (2 << 20))
    (tmp_path / "empty").touch()
    for files, changes, complaint in [
        (tmp_path / "absent", {}, "cannot read .*absent': No such file"),
        (tmp_path, {}, "no regular file"),
        (tmp_path / "cut.gz", {}, "cannot read .*cut.gz"),
        (tmp_path / "bad.gz", {}, "bad.gz', line 2: 'x'"),
        (tmp_path / "long", {}, "line 1: it is longer than 1 MiB"),
        (tmp_path / "empty", {}, "empty' is empty"),
        ([], {}, "the list of files is empty"),
        ([], {"slots": {"a": "uint64"}}, "the slot 'a' is 'uint64'"),
        ([], {"slots": {"a": None}}, "at least one slot"),
        ([], {"batch_size": 0}, "batch_size"),
        ([], {"share": (2, 2)}, "share"),
    ]:
        with pytest.raises(BadInput, match=complaint):
            list(multislot.read(files, **{"slots": {"a": "int64"}, "batch_size": 4} | changes))
