"""Reading delimited event tables: column detection, dialects and errors."""

import pytest

from spicefast import DataError
from spicefast.formats import source
from spicefast.formats.tables import delimited
from tests.formats.helpers import read_cases_by_id
from tests.paths import CASES_DIRECTORY
from tests.samples import HEADER, format_table

LOG_CSV = "case,activity,time\n1,pay,2024-03-01 09:10\n2,call,2024-03-01 09:05\n1,order,2024-03-01 09:00\n"
EXPECTED_CASES = {"1": ["order", "pay"], "2": ["call"]}


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("ids-stay-text", {"NA": ["open", "null"], "007": ["open"], "7": ["close"]}),
        ("unsorted", EXPECTED_CASES),
        ("tied-times", {"1": [f"e{n}" for n in range(20, 0, -1)]}),
        ("clock-change", {"1": ["pack", "ship"]}),
        ("spreadsheet", {"A": ["Eingang", "Prüfung"]}),
        ("stays-text", {"1": ["start", "=1+1"], "2": ["start", "<b>[red]x"]}),
    ],
)
def test_read_returns_cases_of_sample_logs(name, expected):
    assert read_cases_by_id(CASES_DIRECTORY / f"{name}.csv") == expected


@pytest.mark.parametrize("name", ["log.csv", "log"])
@pytest.mark.parametrize(
    "content",
    [
        LOG_CSV.replace(",", "\t"),
        LOG_CSV.replace(",", "|"),
        LOG_CSV.replace(",", " , "),
        LOG_CSV.replace("\n", "\r"),
        LOG_CSV.replace("0\n", "0,\n"),
        LOG_CSV.replace("\n", "\n\n,,\n"),
        LOG_CSV.replace(",pay", ', "pay"'),
        LOG_CSV.replace("\n2", "\ncase,activity,time\n2"),
        'sep=;\n"Orders; 5" wide\n\n' + LOG_CSV.replace(",", ";"),
        LOG_CSV.replace("case,activity,time", "Case_ID,Event Name,when"),
        LOG_CSV.replace("time", "date,time").replace(" ", ",").replace("01,09:10", "02,08:00"),
        LOG_CSV.replace("2024-03-01", "01/03/2024"),
    ],
)
def test_read_accepts_delimiter_and_header_variants(read_log, content, name):
    assert read_log(content, name) == EXPECTED_CASES


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("who,activity\n1,a\n", "no column is the case; there are 'who', 'activity'.*--case"),
        ("case,page,action\n1,a,b\n", "could be 'page' or 'action'.*--activity"),
        (
            "case,activity,from,to\n1,a,2024-03-01,2024-03-04\n1,b,2024-03-02,2024-03-03\n",
            "--time to, or --time from",
        ),
        ("case,activity\n", "no events"),
        ("case,activity,time\n1,a,2\n1,b,inf\n", "row 3: the time 'inf' is not a number"),
        ("loan_id,activity,user\n1,a,x\n", "the case could be 'user' or 'loan_id'"),
        (
            "case,activity,time,created\n1,a,30,2024-03-01\n1,b,5,2024-03-01\n",
            "one day.*'time' would order",
        ),
        ("case,activity,time\n1,a,23:50\n1,b,00:10\n", "lack a year or a date"),
        ("case,activity,time\n1,a,Dec 31 23:50\n1,b,Jan 1 00:10\n", "lack a year or a date"),
        ("case,activity,seq\n1,b,2\n1,a,1\n", "Give --time seq, or --time none"),
        ("case,activity,time\n1,a,2024-03-01 09:00 IST\n1,b,2024-03-01 09:00 JST\n", "name another zone"),
        ("case,activity\n1,a\n2,b\n3,a\n", "every case has one event"),
        (LOG_CSV.replace("call", ""), "row 3: 'activity' is empty"),
        (LOG_CSV.replace("2024-03-01 09:05", ""), "row 3: 'time' is empty.*--time none"),
        (
            LOG_CSV.replace("\n2,call,2024-03", "\n\n2,call,2024-13"),
            "row 4: '2024-13-01 09:05' is not a time",
        ),
        (LOG_CSV.replace("09:05", "09:05Z"), "row 3: some times have a time zone"),
        (LOG_CSV.replace("call", "call, back"), "row 3: the row has 4 cells"),
        (LOG_CSV.replace("call", '"call'), "row 3: a quote is not closed"),
        (LOG_CSV.replace("call", "Pr\x81fung").encode("latin-1"), "row 3: this is not UTF-8"),
    ],
)
def test_read_error_names_cause_of_invalid_table(read_log, content, message):
    with pytest.raises(DataError, match=message):
        read_log(content)


@pytest.mark.parametrize(
    "log",
    [
        "Date,Time,BlockId,Event\n081110,000001,1,b\n081109,235959,1,a\n",
        "case,activity,processing_time,due_date\n1,a,30,2024-03-02\n1,b,5,2024-03-01\n",
        "case,activity,date,duration\n1,a,2024-03-01,05:00\n1,b,2024-03-01,01:00\n",
        "case,activity,date\n1,b,01022024\n1,a,31012024\n",
        "case,activity,date,time\n1,b,2024-03-01 00:00:00,10:00\n1,a,2024-03-01 00:00:00,9:00\n",
        "ID,_CASE_KEY,ACTIVITY_EN\n8,1,a\n9,1,b\n",
        "case,event,concept:name\n1,a,1\n1,b,1\n",
        'case\tactivity\tnote\n1\ta\t"x\n1\tb\ty"\n',
        'case,activity,note\n1,a,5" wide\n1,b,"say \\"b\\", twice"\n',
        b"case,activity,note\n1,a,Pr\xfcfung\n1,b,\n",
        '{"case": 1, "activity": "b", "tags": ["x"], "ts": 2}\n{"case": 1, "activity": "a", "ts": 1}\n',
        '{"user_id": 1, "events": ["a", "b"]}\n',
    ],
)
def test_read_ignores_misleading_columns(read_log, log):
    assert read_log(log, "log") == {"1": ["a", "b"]}


def test_read_does_not_parse_table_with_unknown_headers_as_tokens(read_log):
    with pytest.raises(DataError, match="--case Vorgang --activity Aktion"):
        read_log("Vorgang\tAktion\tZeit\n1\ta\t01.03.2024 09:00\n", "log.txt")


def test_read_joins_case_across_directory_files(tmp_path):
    header, *rows = LOG_CSV.splitlines(keepends=True)
    for day, text in enumerate([rows[0], "", rows[1] + rows[2]]):
        (tmp_path / f"{day}.csv").write_text(header + text)
    assert read_cases_by_id(tmp_path) == EXPECTED_CASES
    (tmp_path / "3.csv").write_text(f"{header}1,late,soon\n")
    with pytest.raises(DataError, match=r"3\.csv, row 2: 'soon' is not a time"):
        read_cases_by_id(tmp_path)


def test_read_selects_columns_by_option(read_log):
    log = "Who,What,State,When\n1,b,,2\n1,a,done,1\n"
    assert read_log(log, case="who", activity=["what", "State"], time="when") == {"1": ["a+done", "b"]}
    assert read_log(LOG_CSV, time="none")["1"] == ["pay", "order"]


def test_read_accepts_space_before_quote_and_large_cell(read_content):
    assert read_content(f'case, activity, note\n1, "a, b", "{"x" * 200_000}"\n1, c, ""\n') == {
        "1": ["a, b", "c"]
    }


def test_read_is_independent_of_chunk_size(read_content, monkeypatch):
    rows = [[n % 7, f"step\n{n % 3}", f"{n % 28 + 1:02}/02/2024 09:{n % 60:02}"] for n in range(9000)]
    expected = read_content(format_table([HEADER, *rows]))
    monkeypatch.setattr(source, "BLOCK_BYTES", 999)
    monkeypatch.setattr(delimited, "CHUNK_BYTES", 5000)
    assert read_content(format_table([HEADER, *rows])) == expected
    with pytest.raises(DataError, match="row 9002: 'soon' is not a time"):
        read_content(format_table([HEADER, *rows, [1, "a", "soon"]]))


@pytest.mark.parametrize(
    "log",
    [
        "case,activity,conversion_time\n1,b,2024-03-02 10:00\n1,a,2024-03-01 10:00\n",
        "case,activity,Timestamp (time zone: UTC)\n1,b,2024-03-02 10:00\n1,a,2024-03-01 10:00\n",
        "customer_id,event,amount_paid,product_id,time\n1,b,5,7,2\n1,a,6,8,1\n",
        "session_id,step,action_type,timestamp\n1,2,b,2\n1,1,a,1\n",
        "case | activity\n-----|-----\n1 | a\n1 | b\n",
        "user,event,day,signup\n1,b,2024-03-02,2023-01-01 09:00\n1,a,2024-03-01,2023-01-01 09:00\n",
        "case,activity,created\n1,b,2024年3月12日 10:00\n1,a,2024年3月2日 10:00\n",
        "case,activity,month\n1,b,2024-10\n1,a,2024-09\n",
        "\ufeffcase,activity\n1,a\n\ufeffcase,activity\n1,b\n",
        '{"case": [1, 1], "activity": ["a", "b"]}',
        '[["case", "activity"], [1, "a"], [1, "b"]]',
    ],
)
def test_read_accepts_export_variants(read_content, log):
    assert read_content(log) == {"1": ["a", "b"]}
