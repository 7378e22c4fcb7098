"""Tables with text, gaps and odd headers are trained on and predicted from as they are."""

import csv
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow
import pytest
from sklearn.linear_model import LogisticRegression

import lambdaml
from lambdaml import InputError
from lambdaml.data.guessing.columns import Reading
from tests.support import data
from tests.support.channels import keys_in
from tests.support.commands import cli, cli_json
from tests.support.reading import CODECS, file_of, rows_of, shards

pytestmark = pytest.mark.lengthy

X, Y = data.classification(300, 3)


def categories_of(result):
    return {column["name"]: column["features"] for column in result.columns if column["kind"] == "category"}


@pytest.fixture
def birds():
    """Text first, text among the features, gaps everywhere, and a year last."""
    random, (X, y) = np.random.default_rng(0), data.classification(400, 2, classes=3)
    frame = pd.DataFrame(
        {"kind": np.array(["=1+1", 'a "b", c', "Ädelie"])[y], "isle": random.choice(["N", "S", "W"], 400)}
    )
    frame = frame.assign(
        bill=X[:, 0], mass=X[:, 1] * 64, sex=random.choice(["f", "m"], 400), year=random.integers(2007, 2010, 400)
    )
    return frame.mask(random.random(frame.shape) < 0.03)


def by_hand(frame, training):
    numbers = ["bill", "mass", "year"]
    filled = frame[numbers].fillna(training[numbers].mean())
    isle, sex = ([frame[name] == word for word in words] for name, words in (("isle", "NSW"), ("sex", "fm")))
    return np.column_stack([*isle, filled.bill, filled.mass, *sex, filled.year]).astype(float)


@pytest.mark.parametrize("form", ["csv", "cp1252", "parquet", "frame"])
def test_a_table_with_text_and_gaps_trains_as_it_is(birds, form):
    labelled, given = birds.dropna(subset="kind"), "birds"
    if form == "frame":
        given = labelled.drop(columns="kind"), labelled.kind
    elif form == "parquet":
        birds.astype({"isle": "category"}).iloc[::-1].to_parquet(given)
    else:
        birds.to_csv(given, na_rep="NA", index=False, encoding="utf-8" if form == "csv" else form)
    result = lambdaml.train(given, workers=3)
    expected = LogisticRegression(solver="newton-cholesky", tol=1e-10).fit(by_hand(labelled, labelled), labelled.kind)
    model, said = lambdaml.load(result.model), " ".join([*result.notes, *result.warnings])
    np.testing.assert_allclose(model.weight, expected.coef_, atol=2e-3)
    np.testing.assert_allclose(model.predict_proba(birds), expected.predict_proba(by_hand(birds, labelled)), atol=1e-3)
    assert categories_of(result) == {"isle": 3, "sex": 2}
    assert f"{labelled[['bill', 'mass', 'year']].isna().sum().sum()} missing numbers" in said
    assert form == "frame" or (f"{400 - len(labelled)} rows" in said and "The label is column 'kind'" in said)


def test_predict_matches_columns_by_name_and_keeps_labels_whole(birds):
    birds.to_csv("birds.csv", index=False)
    result = cli_json("train", "birds.csv", "--test", "birds.csv", "--out", "m")
    assert result["metrics"]["test"] == result["metrics"]["train"]
    scores = cli_json("evaluate", "m", "birds.csv")
    assert (scores["accuracy"], scores["loss"]) == pytest.approx(
        (result["metrics"]["train"]["accuracy"], result["metrics"]["train"]["loss"])
    )

    new = birds.drop(columns="kind").replace({"isle": {"W": "elsewhere"}})
    expected = lambdaml.load("m").predict(new.replace({"isle": {"elsewhere": None}})).tolist()
    assert set(expected) == set(birds.kind.dropna())
    new.iloc[:, ::-1].rename(columns=str.upper).to_csv("named.csv.gz", index=False, sep=";", decimal=",")
    new.to_csv("bare.csv", index=False, header=False)
    for path in ("named.csv.gz", "bare.csv"):
        done = cli("predict", "m", path)
        assert [label for (label,) in csv.reader(done.stdout.splitlines())] == expected
        assert "a category that training never saw" in done.stderr
    Path("one.csv").write_text("N,0.1,,,\n")
    assert cli("predict", "m", "one.csv").stdout.count("\n") == 1


def test_a_number_is_one_category_however_pandas_spells_it():
    frame = pd.DataFrame({"x": np.arange(300) % 7, "tier": [1, 2, 3] * 100, "zip": ["01234", "94110"] * 150})
    frame["label"] = np.where((frame.tier == 2) & (frame.zip == "01234"), "yes", "no")
    Path("months").mkdir()
    frame.to_csv("months/jan.csv", index=False)
    frame.assign(tier=frame.tier.mask(frame.index == 0)).to_csv("months/feb.csv", index=False)
    assert ",2.0," in Path("months/feb.csv").read_text()
    result = lambdaml.train("months", categorical=["tier", "zip"])
    assert categories_of(result) == {"tier": 3, "zip": 2}
    model, reread = lambdaml.load(result.model), pd.read_csv("months/jan.csv")  # in which 01234 is 1234
    for X in (reread, reread.astype({"tier": float}), pyarrow.table(frame.iloc[:, ::-1])):
        assert model.predict(X).tolist() == frame.label.tolist()
    with pytest.warns(UserWarning, match="100 cells of X .* such as '4' in column 'tier'"):
        model.predict(reread.replace({"tier": {3: 4}}))


def test_a_gap_in_a_table_of_one_column_keeps_its_row():
    model = lambdaml.train((pd.DataFrame({"x": [1.0, 2, 6, None]}), [1.0, 2, 6, 3]), model="linear", l2=0).model
    new = pd.DataFrame({"x": [1, None, -1]})
    new.to_csv("new.csv", index=False)
    new.to_parquet("new.parquet")
    for path in ("new.csv", "new.parquet"):
        assert [*map(float, cli("predict", model, path).stdout.split())] == pytest.approx([1, 3, -1], abs=1e-4)


def test_the_mean_is_that_of_the_training_rows_alone_also_when_sparse():
    random = np.random.default_rng(0)
    frame = pd.DataFrame(
        {"y": np.arange(4000) % 2, "x": random.integers(1, 99, 4000), "ticket": [f"t{n}" for n in range(4000)]}
    )
    frame.assign(x=frame.x.mask(frame.index % 10 == 0)).to_csv("rows.csv", index=False)
    found = shards("rows.csv", 3, validation=0.5)
    columns = {
        part: np.concatenate([s.parts[part].features[:, [0]].toarray() for s in found]) for part in found[0].parts
    }
    mean = columns["train"][columns["train"] % 1 == 0].mean(dtype=float)
    assert found[0].schema.means[0] == pytest.approx(mean)
    assert sum(np.isclose(column, mean).sum() for column in columns.values()) == 400


def test_ids_get_a_warning_and_numbers_can_be_categories():
    rows = "".join(f"{n + 7},n{n},{n % 3}000,{n % 2 == 0}\n" for n in range(40))
    result = lambdaml.train(file_of("PassengerId,name,zip,y\n" + rows), categorical="zip")
    assert [warning.split("'")[1] for warning in result.warnings] == ["PassengerId", "name"]
    assert result.features == 1 + 40 + 3
    assert lambdaml.load(result.model).predict([[7, "n0", "0000"]]).tolist() == [True]
    [warning] = lambdaml.train("data", drop=["passengerid", "name"]).warnings
    assert "no better than a constant" in warning


def test_accents_are_one_however_typed_and_near_twins_get_a_warning():
    found = shards(file_of("town,sex,y\n" + "Gen\u00e8ve,f,a\nGene\u0300ve,F.,b\n" * 3))[0]
    assert found.schema.categories[0] == ["Genève"]
    assert found.warnings == ["In column 'sex', 'F.' and 'f' count as different. If they are not, spell them alike."]


def test_the_zip_reads_every_format_in_place(make_lambda, s3, bucket):
    service = make_lambda({"DataBucketArns": f"arn:aws:s3:::{bucket}"})
    frame = pd.DataFrame(X, columns=list("abc")).assign(label=Y, é="ü")
    parts = [frame[number::8] for number in range(8)]
    bodies = [pack(part.to_csv(index=False).encode()) for pack, part in zip(CODECS.values(), parts, strict=False)]
    bodies += [parts[5].to_parquet(index=False), parts[6].to_json(orient="records", lines=True)]
    for number, body in enumerate([*bodies, parts[7].to_csv(index=False).encode("cp1252")]):
        s3.put_object(Bucket=bucket, Key=f"rows/{number}", Body=body)
    result = lambdaml.train(f"s3://{bucket}/rows", on="lambda", workers=2)
    assert (result.rows, result.objective) == (300, pytest.approx(data.optimum("logistic", X, Y), rel=1e-6))
    assert [key for key in keys_in(service.store) if "/input/" in key] == []


ROWS = "1.5,2.5,3.25,a\n2.5,1.5,0.5,b\n" * 3


@pytest.mark.parametrize("header", ["0,1,2,species", "0,1,2,3", "x,y,z,a"])
def test_a_header_of_numbers_or_with_a_name_that_is_also_a_value(header):
    assert rows_of(shards(file_of(f"{header}\n{ROWS}"), label="-1")) == rows_of(shards(file_of(ROWS)))


@pytest.mark.parametrize("content", ["400,410,420,species\n" + ROWS, "text,spam\n" + "hi,ham\nwin,spam\n" * 3])
def test_where_the_first_row_could_be_either_the_user_is_asked(content):
    with pytest.raises(InputError, match="--header yes or --header no"):
        shards(file_of(content), label="-1")
    assert [len(rows_of(shards("data", label="-1", header=word))) for word in ("yes", "no")] == [6, 7]
    assert len(rows_of(shards("data", label=content.split("\n")[0].split(",")[-1]))) == 6


def predicted(model, content, **reading):
    from lambdaml.models.applying import Pass, predictions

    reading, notes = Reading(labels="none", schema=model._description.schema, **reading), []
    blocks = [
        predictions(model, *block, probabilities=False) for block in Pass(model, file_of(content), reading, notes)
    ]
    return [label for block in blocks for label in block], " ".join(notes)


def test_new_rows_never_shift_against_a_model_without_names():
    model = lambdaml.load(lambdaml.train(file_of("5.5,1.5,hi\n0.1,1.5,lo\n" * 9)).model)
    for content in (",a,b\n0,5.5,1\n1,0.1,1\n", "label,a,b\nlo,5.5,1\nlo,0.1,1\n", "5.5,1,lo\n0.1,1,?\n"):
        assert predicted(model, content)[0] == ["hi", "lo"]
    assert "1 row of data has only empty cells, and is dropped." in predicted(model, "5.5,1\n,\n0.1,1\n")[1]
    with pytest.raises(InputError, match="none of the model's classes"):
        predicted(model, "0,5.5,1\n1,0.1,1\n")


def test_new_rows_of_words_keep_their_first_row_and_their_spaces():
    model = lambdaml.load(lambdaml.train(file_of("New York,a\nLos Angeles,b\n" * 9), label=-1).model)
    assert predicted(model, "New York\nLos Angeles\n")[0] == ["a", "b"]


def test_words_among_numbers_are_never_encoded_unasked():
    content = "a,b,label\n1,-,0\n2,1.5,1\n3,-,oops\n4,2.5,1.0\n5,-,oops\n"
    with pytest.raises(InputError, match=r"line 2: column 'b' holds '-'.*--missing"):
        shards(file_of(content))
    found = shards("data", categorical=["b"])[0]
    assert (found.schema.classes, "mix numbers and words" in found.warnings[0]) == (["0", "1", "oops"], True)


def test_stray_quotes_in_a_tsv_are_text_and_times_are_no_pairs():
    found = shards(file_of('text\tlabel\n"open\t0\nplain\t1\n"hi" she said\t0\nclose"\t1\n'), 2)
    assert found[0].schema.categories == {0: ['"hi" she said', '"open', 'close"', "plain"]}
    assert shards(file_of("0\t09:30\n1\t10:45\n" * 3), label="0")[0].schema.categories == {0: ["09:30", "10:45"]}


def test_parts_with_only_a_header_do_not_decide_the_columns():
    Path("parts").mkdir()
    for number in range(4):
        Path(f"parts/{number}").write_text("c,label\n" + "red,a\nblue,b\n" * (number == 1))
    assert rows_of(shards("parts")) == [("a", 0, 1), ("b", 1, 0)]


def test_dates_and_booleans_are_the_same_in_a_frame_in_parquet_and_in_csv():
    truth = np.arange(60) % 4 == 0
    frame = pd.DataFrame({"day": pd.to_datetime(["2024-01-02", "2024-01-01"] * 30), "flag": np.arange(60) % 4 < 2})
    frame.assign(label=truth).to_parquet("rows.parquet")
    frame.assign(label=truth).to_csv("rows.csv", index=False)
    for rows in ("rows.parquet", (frame, truth)):
        result = lambdaml.train(rows, test="rows.csv", l2=1e-6)
        assert result.metrics["test"]["accuracy"] == 1
        assert lambdaml.load(result.model).predict(frame).tolist() == truth.tolist()


def test_a_frames_labels_are_taken_as_they_are_and_its_columns_can_be_named():
    frame, labels = pd.DataFrame({0: [1, 2, 3] * 20, 1: 0.5}), ["NA", "01", "1"] * 20
    result = lambdaml.train((frame, labels), categorical=0, drop=[1])
    assert (result.features, lambdaml.load(result.model).predict([[1], [2], [3]]).tolist()) == (3, labels[:3])
