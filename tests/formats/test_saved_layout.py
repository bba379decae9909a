"""A model reads later files with the options of its training data."""

import pytest

import spicefast
from tests.paths import CASES_DIRECTORY
from tests.samples import HEADER, format_json_lines, format_table


@pytest.fixture
def train_and_rank(tmp_path):
    """Return a function that trains on `training_text` and returns the top label of each prefix."""

    def train_and_rank(training_text, prefix_text, **options):
        (tmp_path / "train").write_text(training_text)
        (tmp_path / "prefixes").write_text(prefix_text)
        spicefast.train(tmp_path / "train", "kn", output=tmp_path / "model", **options)
        return [row[0] for row in spicefast.load(tmp_path / "model").rank(tmp_path / "prefixes")]

    return train_and_rank


ACTIVITIES = ["Create order", "Check credit", "Ship goods"]


@pytest.mark.parametrize(
    "training_text",
    [
        format_table([ACTIVITIES] * 5),
        format_table([HEADER[:2], *([n, x] for n in range(5) for x in ACTIVITIES)]),
        format_json_lines([ACTIVITIES] * 5),
    ],
)
def test_model_splits_prefixes_like_training_data(train_and_rank, training_text):
    assert train_and_rank(training_text, "Create order\n") == ["Check credit"]
    assert train_and_rank(training_text, "Create order,Check credit\n") == ["Ship goods"]


@pytest.mark.parametrize("extra_lines", ["", "/home /help\n" * 2, "/home /help\n" * 9])
def test_model_keeps_comma_within_symbol(train_and_rank, extra_lines):
    assert train_and_rank("/home /s?q=a,b /pay\n" * 5 + extra_lines, "/home /s?q=a,b\n") == ["/pay"]


def test_model_does_not_read_short_prefixes_as_spice(train_and_rank):
    assert train_and_rank("3 7 1 5 9\n1 2 8\n" * 5, "3 7\n1 5\n1 2\n1 5\n") == ["1", "9", "8", "9"]


def test_model_reuses_training_time_column_and_date_format(train_and_rank, tmp_path):
    log = "case,activity,seq,time\n1,b,2,5\n1,a,1,6\n1,c,3,4\n"
    (tmp_path / "log").write_text(log)
    (tmp_path / "later").write_text(log.rpartition("1,c")[0])
    assert spicefast.train(spicefast.read(tmp_path / "log", time="seq"), "kn").rank(
        tmp_path / "later", 1
    ) == [["c"]]
    for training_times, prefix_times, dates in [
        (["31/01/2024", "01/02/2024", "02/02/2024"], ["02/01/2024", "01/02/2024"], None),
        (["2024_1_9", "2024_1_10", "2024_2_1"], ["2024_3_9", "2024_3_10"], "%Y_%m_%d"),
    ]:
        texts = [
            format_table([HEADER, *([1, x, t] for x, t in zip("abc", times, strict=False))])
            for times in (training_times, prefix_times)
        ]
        assert train_and_rank(*texts, dates=dates) == ["c"]


def test_model_reuses_training_layout(train_and_rank):
    assert train_and_rank("u1 a b c\nu2 a b c\n", "u9 a b\n", format="lines", case=1) == ["c"]
    assert train_and_rank("u1 a b c\nu2 a b c\n", "a b\n", format="lines", case=1) == ["c"]
    assert train_and_rank("1 a\n1 b\n1 c\n", "7 a\n7 b\n", case=1, activity=2) == ["c"]
    assert train_and_rank("id,t1,t2,t3\np,a,b,c\n", "id,t1,t2\nq,a,b\n", format="wide") == ["c"]
    assert train_and_rank("who,steps\np,a b c\n", "who,steps\nq,a b\n", sequence="steps") == ["c"]
    assert train_and_rank(">s\nACG\n", "AC\n") == ["G"]


def test_model_reuses_training_encoding(tmp_path):
    (tmp_path / "data").write_bytes("вход выход\n".encode("koi8-r") * 3)
    (tmp_path / "prefixes").write_bytes("вход\n".encode("koi8-r"))
    model = spicefast.train(tmp_path / "data", "kn", encoding="koi8-r")
    assert model.rank(tmp_path / "prefixes", 1) == [["выход"]]


def test_model_reuses_training_date_order():
    model = spicefast.train(CASES_DIRECTORY / "day-or-month.csv", "3gram", dates="day-first")
    assert model.rank(CASES_DIRECTORY / "day-or-month.csv", 1) == [[None]]
