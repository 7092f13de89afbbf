"""What users bring to the planning tools: modules' names, counts files and edited CSV."""

import csv
import io
import json

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import dsv3
from dsv3.errors import UsageError
from dsv3.files import printable
from dsv3.planning.routing import read_counts
from dsv3_tools.benchmarks.gemm import read_gemms
from tests.test_files import damaged, reuses_tmp_path, savings, value_or_usage_error

CSV = "pass,m,n,k,a_dtype,group_sizes,example\nwgrad,4,6,8,bfloat16,3 5,up\nforward,1,2,3,,,q\n"


def recorded(name):
    model = nn.Sequential()
    model.add_module(name, nn.Sequential(nn.Linear(2, 3, bias=False)))
    with dsv3.record(model) as report:
        model(torch.ones(1, 2))
    return report


@pytest.mark.parametrize("name", ["=cmd", "+1", "-1", "@SUM(A1)", " =1", "\t=1", "\r=1", "a;=1"])
def test_a_module_name_is_no_formula_in_the_csv(name):
    for delimiter in ",;":
        rows = csv.reader(io.StringIO(recorded(name).csv()), delimiter=delimiter)
        assert not any(cell.strip().startswith(tuple("=+-@")) for row in rows for cell in row)


def test_a_module_name_stays_text_on_one_line_in_every_view():
    report = recorded("[red]#\x1b[2J\nx")
    for view in (str(report), report.parameter_table(), report.csv(), *report.lines()):
        assert r"[red]#\x1b[2J\nx.0" in view and printable(view) == view
    assert report.to_dict()["linears"][0]["name"] == "[red]#\x1b[2J\nx.0"


@reuses_tmp_path
@given(st.permutations([8, 0, 6, 6] + [1] * 12), savings)
def test_counts_read_alike_however_they_were_saved(tmp_path, counts, saving):
    with saving.of(json.dumps(counts, indent=0), tmp_path / "my é.JSON") as path:
        assert read_counts(path, dsv3.Config(), 8) == tuple(counts)


@reuses_tmp_path
@given(st.sampled_from([1e308, 10**400, "2", None]) | st.floats() | st.integers())
def test_any_counts_give_a_value_or_a_usage_error(tmp_path, count):
    data = json.dumps([count] * 15 + [2.0]).encode()
    value_or_usage_error(lambda path: read_counts(path, dsv3.Config(), 8), tmp_path / "c", data)


def gemms(folder, text):
    (folder / "gemms.csv").write_text(text)
    return read_gemms(folder / "gemms.csv")


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "text",
    [
        "sep=;\n" + CSV.replace(",", ";"),
        "My GEMMs, layer 3\n\n" + CSV.replace(",", "\t"),
        CSV.replace("a_dtype,group_sizes", 'A Dtype, "Group Sizes"'),
        CSV.replace("wgrad", "WGrad").replace(",4,", ",4.0,"),
        CSV.replace("up\n", "up,,\n  \n,,,\n"),
    ],
)
def test_the_csv_reads_alike_after_a_spreadsheet(tmp_path, text):
    assert gemms(tmp_path, text) == gemms(tmp_path, CSV)


@pytest.mark.parametrize(
    ("text", "doubt"),
    [
        (CSV.replace("group_sizes", "group_size"), "line 1.*Did you mean group_sizes"),
        (CSV.replace("wgrad", "w_grad"), "line 2.*Did you mean wgrad"),
        (CSV[: CSV.index(" 5,up")], "line 2.*cut off"),
    ],
)
def test_a_csv_that_may_mean_something_else_is_not_timed_in_silence(tmp_path, text, doubt):
    with pytest.warns(UserWarning, match=doubt):
        gemms(tmp_path, text)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("\n\nm,n,k\n1,024,8,8\n", "line 4: 4 cells"),
        ("m,n,k,M\n1,2,3,4\n", "line 1.*two columns m"),
    ],
)
def test_an_ambiguous_csv_is_refused(tmp_path, text, cause):
    with pytest.raises(UsageError, match=cause):
        gemms(tmp_path, text)


@reuses_tmp_path
@given(damaged(CSV.encode()))
def test_a_damaged_csv_gives_products_or_a_usage_error(tmp_path, data):
    value_or_usage_error(read_gemms, tmp_path / "gemms.csv", data)
