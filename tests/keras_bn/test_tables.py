"""CSV files and DataFrames."""

import keras
import numpy as np
import pandas as pd
import pytest
from keras import layers as L

from keras_bn import InputError
from keras_bn.data import Data
from tests.support import tensorflow_only

CLEAN = "a,b,c,y\n31.5,7,1200.25,cat\n40,12,-3.75,dog\n"
VALUES = [[31.5, 7, 1200.25], [40, 12, -3.75]]


def vector(width=3, dtype=None):
    return keras.Sequential([keras.Input((width,), dtype=dtype), L.Dense(2)])


def named(**dtypes):
    inputs = {name: keras.Input((1,), dtype=dtype, name=name) for name, dtype in dtypes.items()}
    return keras.Model(inputs, [L.Identity()(x) for x in inputs.values()])


@pytest.fixture
def read(tmp_path):
    def read(model, content, labels=None, rows=100):
        if not isinstance(content, pd.DataFrame):
            encoded = content if isinstance(content, bytes) else content.encode()
            (content := tmp_path / "t.CSV").write_bytes(encoded)
        (part,) = Data(model, content, labels=labels).sample(rows)
        return [x.tolist() for x in part.arrays + part.labels]

    return read


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.replace("cat", "çat;猫").replace("dog", "ðog"),
        "\ufeff" + CLEAN.replace(",", ";").replace("\n", "\r\n"),
        CLEAN.replace(",", ";").replace(".", ","),
        CLEAN.replace(",", "\t").replace("\n", "\r"),
        CLEAN.replace(",", ", "),
        CLEAN.replace("\n", ",\n"),
        "\n" + CLEAN.replace("\n", "\n\n  \n,,,\n"),
        ',a,b,c,Y \n0,"31.5",7.0,1.20025e3, cat\n1,40,12,-3.75,dog',
        "y,400,410,420\n0,31.5,7,1200.25\n1,40,12,-3.75\n",
    ],
)
def test_csv_as_people_save_it(content, read):
    assert read(vector(), content, "y") == [VALUES, [0, 1]]


def test_csv_without_a_header(read):
    body = "31.5,7,1200.25\n40,12,-3.75\n"
    for content in (
        body,
        "\ufeff" + body,
        body.replace(",", ";").replace(".", ","),
        "0,1,2\n" + body,
    ):
        assert read(vector(), content) == [VALUES]
    assert read(vector(), CLEAN.partition("\n")[2], "3") == [VALUES, [0, 1]]
    assert read(vector(1), "0\n2.5\n") == [[[0], [2.5]]]


def test_missing_values_truth_values_and_large_integers(read):
    np.testing.assert_equal(read(vector(), "a,b,c\n,NA,TRUE\n"), [[[np.nan, np.nan, 1]]])
    if keras.config.backend() != "jax":
        assert read(vector(1, "int64"), f"id\n{2**53 + 1}\n") == [[[2**53 + 1]]]


@tensorflow_only
def test_columns_go_by_name_and_text_stays_text(read):
    content = 'id,site,age\n1,007,3\n2,NA,4\n3,,5\n4,"a,\nb",6\n'
    wanted = [[[3], [4], [5], [6]], [["007"], ["NA"], [""], ["a,\nb"]]]
    assert read(named(site="string", age="float32"), content) == wanted


@pytest.mark.parametrize(
    ("content", "labels", "message"),
    [
        (CLEAN, None, "takes 3 column.*has 4.*'c', 'y'. Name the label column"),
        ("a,b,y\n1,2,3\n", "y", "has 2: its columns are 'a', 'b'. Add the missing 1"),
        (CLEAN, "label", "no column 'label'"),
        ("a,y,c,y\n1,2,3,4\n", "y", "2 columns named 'y'"),
        ("Results\n\n" + CLEAN, "y", "Line 1 .* has 1 field.*Remove any title"),
        ("Results;\n\n" + CLEAN.replace(",", ";"), "y", "Line 1 .* has 2 field"),
        ("Results,,,\n" + CLEAN, "y", "Line 1 .* column 2 no name.*remove any title"),
        (CLEAN.replace("y\n", "y\nkg,m,s,-\n"), "y", "Line 2 .* 'kg' in column 'a'"),
        (CLEAN + "1,2", "y", "Line 4 .* has 2 field"),
        (CLEAN + "1,2,3,cat\n" * 60 + "1,2,3,4,cat\n", "y", "Line 64 .* has 5 field"),
        (CLEAN + '1,2,3,"cat\n', "y", "Close every quote"),
        (CLEAN + "1,2,3,\n", "y", "Line 4 .* write a label"),
        (CLEAN.replace("1200.25", '"1,200.25"'), "y", "'1,200.25' in column 'c'.*thousands"),
        ("a;b;c\n1;2;1,234\n", None, "'1,234' in column 'c'.*decimal point"),
        ("a;b;c\n0,5;2;1.234\n", None, "'1.234' in column 'c'.*decimal comma"),
        ("#REF!,2,3\n4,5,6\n", None, "Line 1 .* '#REF!'"),
        ("a,b,c\n", None, "no rows"),
        ("", None, "empty"),
        (CLEAN.encode("utf-16"), "y", "UTF-8"),
        (CLEAN.replace("cat", "é").encode("latin-1"), "y", "UTF-8"),
    ],
)
def test_a_doubtful_csv_is_refused_with_its_cause(content, labels, message, read):
    with pytest.raises(InputError, match=message):
        read(vector(), content, labels)


def test_named_inputs_that_a_table_cannot_fill(read):
    with pytest.raises(InputError, match=r"no column for the input\(s\) \['d'\]"):
        read(named(a="float32", d="float32"), CLEAN)
    with pytest.raises(InputError, match="'31.5' in column 'a'.*whole number"):
        read(named(a="int32", b="int32"), CLEAN)


def test_rows_and_labels_stay_paired_in_a_long_file(tmp_path):
    (tmp_path / "t.csv").write_text("x,y\n" + "".join(f"{n},{-n}\n\n" for n in range(500)))
    data = Data(vector(1), tmp_path / "t.csv", labels="y")
    (rows,) = data.sample(6)
    np.testing.assert_array_equal(rows.arrays[0][:, 0], -rows.labels[0])
    assert (len(rows), rows.arrays[0].max() > 250) == (6, True)
    parts = [part.arrays[0][:, 0] for part in data.stream(batch_size=64)]
    np.testing.assert_array_equal(np.concatenate(parts), range(500))


def test_frames_with_every_kind_of_number(read):
    frame = pd.DataFrame({"a": [True, False], "b": pd.array([1, None], "Int64"), "c": [2, 3]})
    frame = frame.astype({"c": "category"}).assign(y=["dog", "cat"]).set_axis([7, 3])
    np.testing.assert_equal(read(vector(), frame, "y"), [[[1, 1, 2], [0, np.nan, 3]], [1, 0]])
    assert read(named(c="int32", a="bool"), frame) == [[[True], [False]], [[2], [3]]]
    with pytest.raises(InputError, match="column 'y' holds 'dog'"):
        read(vector(4), frame)


@tensorflow_only
def test_frames_with_text(read):
    model, frame = named(site="string", age="float32"), pd.DataFrame({"age": [1], "site": ["007"]})
    assert read(model, frame) == [[[1]], [["007"]]]
    assert Data(model, dict(frame)).first.arrays[1].tolist() == [["007"]]
    with pytest.raises(InputError, match="'site' holds 7. Read it with dtype=str"):
        read(model, frame.astype(int))
    with pytest.raises(InputError, match="'site' has missing values"):
        read(model, pd.DataFrame({"age": [1, 2], "site": ["a", None]}))


def test_a_subclassed_model_is_fed_as_it_was_built(read):
    class Sum(keras.Model):
        def call(self, x):
            return x["c"] + x["a"][:, None] if isinstance(x, dict) else x

    by_name, whole = Sum(), Sum()
    by_name({"c": np.ones((1, 1)), "a": np.ones(1)})
    whole(np.ones((1, 3)))
    assert read(by_name, CLEAN) == [[31.5, 40], [[1200.25], [-3.75]]]
    assert read(whole, CLEAN, "y") == [VALUES, [0, 1]]
