"""Parquet files read as the same records in JSON Lines do."""

import json
import os
import sys
from datetime import date

import pytest

from dsv3.errors import UsageError
from tests.data.chats import (
    as_strings,
    assistant,
    call,
    conversations,
    marked,
    tool,
    user,
    write_chat_tokenizer,
    write_parquet,
)
from tests.data.files import stream, write

OTHER_TOOL = {
    "messages": [user("Q"), assistant(None, tool_calls=[call("add", a="1"), call("now")])],
    "tools": [tool("add", "a"), tool("now")],
}


@pytest.mark.parametrize("form", [dict, as_strings])
def test_no_record_gets_the_keys_of_another(tmp_path, form):
    folder = write_chat_tokenizer(tmp_path / "model")
    records = [*conversations(8), OTHER_TOOL]
    if form is dict:  # pyarrow 20 writes an object's keys sorted, and a template prints them so.
        records = json.loads(json.dumps(records, sort_keys=True))
    others = [{"text": "a b"}, {"prompt": "a", "completion": "b"}]
    path = write_parquet(tmp_path / "a.parquet", [*map(form, records), *others], row_group_size=3)
    assert marked(folder, path) == marked(folder, records + others)


def test_a_message_may_hold_what_json_cannot(tmp_path):
    messages = [user("Q"), assistant("A", sent=date(2025, 1, 1))]
    path = write_parquet(tmp_path / "a.parquet", [{"conversation": messages}])
    assert marked(write_chat_tokenizer(tmp_path / "model"), path) == [
        "<s><user>Q<assistant>«A</s>»"
    ]


def test_a_folders_parquet_files_are_read_only_where_it_has_no_other_data(tmp_path):
    for name in "ba":
        write_parquet(tmp_path / f"{name}.parquet", [{"text": name, "image": b"\xff"}])
    assert bytes(stream(tmp_path)) == b"a\nb\n"
    write(tmp_path / "c.txt", "c")
    with pytest.warns(UserWarning, match="not training on a.parquet, b.parquet"):
        assert bytes(stream(tmp_path)) == b"c\n"


def test_a_file_is_known_by_its_content_too(tmp_path):
    assert bytes(stream(write_parquet(tmp_path / "train", [{"text": "a"}]))) == b"a\n"


def test_faults_name_the_file_and_the_row(tmp_path, monkeypatch):
    path = write_parquet(tmp_path / "a.parquet", [{"text": "a"}, {"text": None}])
    with pytest.raises(UsageError, match=r'a\.parquet, row 2: "text" must be a string'):
        stream(path)
    with pytest.raises(UsageError, match=r"row 1.*\['Text'\].*Did you mean text"):
        stream(write_parquet(path, [{"Text": "a"}]))
    os.truncate(path, 100)
    with pytest.raises(UsageError, match=r"a\.parquet: not a whole Parquet file"):
        stream(path)
    with pytest.raises(UsageError, match="git lfs pull"):
        stream(write(path, "version https://git-lfs.github.com/spec/v1\n"))
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(UsageError, match=r"a\.parquet needs the extra dsv3\[parquet\]"):
        stream(path)
