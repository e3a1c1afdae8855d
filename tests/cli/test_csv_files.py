import io

import numpy as np
import pandas as pd
import pytest

from gxflow.cli.csv_files import CsvOptions, read_csv, write_csv

CLEAN = "name,size,count\nNone,1.5,3\nfir,2.25,\nfir,3.0,5\n"


@pytest.fixture
def read(tmp_path):
    def read(content, **options):
        path = tmp_path / "table.csv"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_csv(path, CsvOptions(**options))

    return read


def test_a_clean_file(read):
    frame = read(CLEAN)
    assert frame.to_dict("list") == {
        "name": ["None", "fir", "fir"],
        "size": [1.5, 2.25, 3],
        "count": [3, None, 5],
    }


@pytest.mark.parametrize(
    ("content", "options"),
    [
        (CLEAN.replace(",", ";"), {}),
        (CLEAN.replace(",", "\t"), {}),
        (CLEAN.replace(",", " , "), {}),
        ("\ufeff" + CLEAN.replace("\n", "\r\n"), {}),
        ("\n\n" + CLEAN.replace("\n", "\n\n,,\n"), {}),
        (CLEAN.replace("\n", ",\n"), {}),
        (CLEAN.replace(",\n", ",?\n"), {"na": ["?"]}),
        (CLEAN.replace(",", ";").replace(".", ","), {}),
        ("Trees\n" + CLEAN, {}),
        ("Trees,,\nby the river,,\n,,\n" + CLEAN, {}),
        ("sep=|\n" + CLEAN.replace(",", "|"), {}),
        ("Trees\n\n" + CLEAN, {"skip": 2}),
        (CLEAN.encode("utf-16"), {"encoding": "utf-16"}),
    ],
)
def test_files_as_people_save_them(read, content, options):
    found = read(content, **options).dropna(how="all", axis=1)
    pd.testing.assert_frame_equal(found.reset_index(drop=True), read(CLEAN))


def test_a_file_with_no_header_loses_no_row(read):
    frame = read(CLEAN.partition("\n")[2])
    assert list(frame) == ["column_1", "column_2", "column_3"]
    pd.testing.assert_frame_equal(frame.set_axis(list(read(CLEAN)), axis=1), read(CLEAN))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("Trees\n" + CLEAN.partition("\n")[2], "--skip"),
        ("a;b\n1,234;x\n2,500;y\n", "decimals or thousands"),
        (CLEAN.replace("fir", "f\xf6hre").encode("cp1252"), "--encoding"),
        ("size,2020\n1.5,3\n2.5,4\n", "--header or --no-header"),
        ("a;b\n1.234;x\n987;y\n", "--decimal"),
        ("a,b\n1,2\n3,4,5\n6,7\n", "more cells"),
        ("\n\n", "no rows"),
    ],
)
def test_an_ambiguous_file_is_refused_with_the_flag(read, content, message):
    with pytest.raises(ValueError, match=message):
        read(content)


def test_text_stays_text_and_comes_back(read):
    frame = pd.DataFrame({"=sum": ["=1+1", "@x", "-a", "'=b", "007", "-"], "n": [-1.5] * 6})
    file = io.BytesIO()
    write_csv(file, frame)
    assert [line.split(",")[0] for line in file.getvalue().decode().split()][:5] == [
        "'=sum",
        "'=1+1",
        "'@x",
        "'-a",
        "''=b",
    ]
    assert read(file.getvalue()).to_dict("list") == frame.to_dict("list")


def test_a_code_far_down_the_file_keeps_its_zeros(read):
    frame = read("zip,size\n" + "90210,1.05\n" * 500 + "01234,0.5\n")
    assert frame.iloc[-1].tolist() == ["01234", 0.5]


def test_whole_categories_with_gaps_are_written_whole():
    file = io.BytesIO()
    write_csv(file, pd.DataFrame({"a": pd.Categorical([1, None]), "b": ["x", "y"]}))
    assert file.getvalue().split() == [b"a,b", b"1,x", b",y"]


def test_na_can_be_a_country_and_small_floats_are_exact(read):
    frame = read("country,rate\nNA,0.000000123456789012345678\nZA,NA\nDE,1\n")
    assert frame["country"].tolist() == ["NA", "ZA", "DE"]
    np.testing.assert_array_equal(frame["rate"], [0.000000123456789012345678, np.nan, 1])
