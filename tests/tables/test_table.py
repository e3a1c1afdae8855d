import itertools

import jax
import numpy as np
import pandas as pd
import pytest
from scipy import stats

import gxflow as gx


def make_frame(n, seed):
    rng = np.random.default_rng(seed)
    big = rng.random(n) < 0.3
    return pd.DataFrame(
        {
            "row": np.arange(n),
            "kind": np.where(big, "big", "small"),
            "size": rng.normal(5 * big, 1),
            "count": rng.poisson(4, n).astype("int32"),
            "sparse": np.where(rng.random(n) < 0.6, np.nan, rng.normal(1e9, 2, n)),
            "flag": big & (rng.random(n) < 0.5),
            "note": [f"text {i}" for i in range(n)],
            "day": (
                pd.Timestamp("2020-01-01") + pd.to_timedelta(rng.integers(1000, size=n), "D")
            ).astype(str),
        }
    )


def train(frame, **options):
    return gx.train(frame, key=jax.random.key(0), progress=False, **options)


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    path = tmp_path_factory.mktemp("table") / "table.safetensors"
    gx.save(path, train(make_frame(3000, 0), steps=600))
    return gx.load(path)


def test_samples_have_the_frames_columns_types_and_structure(table, key):
    samples = table.sample(key, 4000)
    assert samples.dtypes.equals(make_frame(5, 0).drop(columns=["row", "note"]).dtypes)
    np.testing.assert_allclose(samples.groupby("kind")["size"].mean(), [5, 0], atol=0.2)
    assert samples["sparse"].isna().mean() == pytest.approx(0.6, abs=0.04)
    assert samples["sparse"].std() == pytest.approx(2, abs=0.2)
    assert samples["count"].min() == 0


def test_the_report_names_each_treatment(table):
    for words in (
        "3,000 of 3,000",
        "row numbers",
        "free text",
        "dates",
        "2 categories",
        "some empty",
    ):
        assert words in table.report


def test_scores_match_the_truth_whatever_the_columns_order(table, key):
    frame = make_frame(2000, 1)
    truth = (
        np.log(np.where(frame.kind == "big", 0.15, 0.7))
        + stats.norm.logpdf(frame["size"], 5 * (frame.kind == "big"))
        + stats.poisson.logpmf(frame["count"], 4)
        + np.where(
            frame["sparse"].isna(),
            np.log(0.6),
            np.log(0.4) + stats.norm.logpdf(frame["sparse"], 1e9, 2),
        )
    )
    scores = table.log_prob(frame.assign(day=None).iloc[:, ::-1], key=key)
    assert np.mean(truth - scores) == pytest.approx(0.03, abs=0.05)


def test_surprising_rows(table, key):
    frame = make_frame(4, 1).assign(
        kind=["small", None, "small", "huge"], flag=[True, False, False, False]
    )
    frame.loc[2, "size"] = np.nan
    with pytest.warns(RuntimeWarning, match="never saw 'huge'"):
        scores = table.log_prob(frame, key=key)
    assert np.isfinite(scores[:3]).all()
    assert scores[3] == -np.inf
    with pytest.raises(ValueError, match="no column 'size'"):
        table.log_prob(frame.drop(columns="size"), key=key)
    with pytest.raises(ValueError, match="both scored and observed"):
        table.log_prob(frame, observed={"size": 0.0})
    with pytest.raises(ValueError, match="names 'colour'"):
        table.sample(key, observed={"colour": "red"})


def test_any_column_can_be_observed(table, key):
    samples = table.sample(key, 1000, observed={"flag": True})
    assert samples["flag"].all()
    assert np.mean(samples["kind"] == "big") > 0.95
    log_p = table.log_prob({"kind": ["big", "big"]}, observed={"size": [0.0, 5.0]})
    np.testing.assert_allclose(np.exp(log_p), [0, 1], atol=0.03)


def test_imputing_fills_every_gap_and_changes_nothing_else(table, key):
    truth = make_frame(1000, 2).set_index("row", drop=False)[::-1]
    gappy = truth.assign(kind=truth["kind"].where(truth["row"] % 2 == 0))
    filled = table.impute(key, gappy)
    assert filled.notna().all(axis=None)
    pd.testing.assert_frame_equal(filled.where(gappy.notna(), gappy), gappy)
    assert np.mean(filled["kind"] == truth["kind"]) > 0.97
    assert filled["sparse"].std() == pytest.approx(2, abs=0.3)


@pytest.mark.slow
def test_unrelated_columns_do_not_break_a_dependence_and_no_row_is_kept(key, tmp_path):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({f"c{i}": rng.choice(list("abcdef"), 3000) for i in range(8)})
    frame["sex"] = rng.choice(["f", "m"], 3000)
    frame["role"] = np.where(frame["sex"] == "f", "wife", "husband")
    model = train(frame, steps=300)
    samples = model.sample(key, 2000)
    assert np.mean((samples["sex"] == "f") == (samples["role"] == "wife")) > 0.98
    assert len(samples.merge(frame)) < 20
    assert max(max(a.shape) for a in jax.tree.leaves(model) if getattr(a, "ndim", 0)) < 1000


@pytest.mark.slow
def test_a_relation_holds_with_polars_and_after_further_training(key):
    rng = np.random.default_rng(0)
    birth, age = rng.integers(1800, 1950, 600), rng.integers(90, size=600)
    pl = pytest.importorskip("polars")
    frame = pl.DataFrame({"birth": birth, "death": birth + age, "age": age})
    model = train(frame, model=train(frame, steps=1), steps=1)
    samples = model.sample(key, 500, observed={"death": 1920})
    assert samples.schema == frame.schema
    assert (samples["birth"] + samples["age"] == 1920).all()
    with pytest.raises(ValueError, match="key="):
        model.log_prob(frame)


def test_categories_alone_sum_to_one_and_match_their_samples(key):
    rng = np.random.default_rng(0)
    first = rng.choice(list("abc"), 40)
    model = train(
        pd.DataFrame({"p": first, "q": np.where(rng.random(40) < 0.8, first, "a")}), steps=50
    )
    grid = pd.DataFrame(itertools.product("abc", repeat=2), columns=["p", "q"])
    probabilities = np.exp(model.log_prob(grid))
    assert probabilities.sum() == pytest.approx(1)
    assert probabilities.min() > 0
    shares = model.sample(key, 100_000).value_counts(normalize=True).sort_index()
    np.testing.assert_allclose(shares, probabilities, atol=0.005)


@pytest.mark.slow
def test_categories_follow_a_given_number(key):
    model = train(make_frame(2000, 0)[["kind", "size"]], given=["size"], steps=300)
    samples = model.sample(key, 1000, cond={"size": [0.0, 5.0]})
    assert np.mean((samples.kind == "big") == (samples["size"] == 5)) > 0.97


@pytest.mark.slow
def test_given_text_and_bounds(key):
    frame = make_frame(1000, 0)[["kind", "size", "count"]].assign(size=lambda f: f["size"].abs())
    model = train(frame, given="kind", bounds={"size": (0, None), "count": (0, None)}, steps=300)
    samples = model.sample(key, 1000, cond={"kind": "big"})
    assert samples["size"].mean() == pytest.approx(5, abs=0.3)
    assert model.sample(key, 1000, cond={"kind": "small"})["size"].min() >= 0
    assert np.isfinite(model.log_prob(frame, key=key)).all()
    with pytest.raises(ValueError, match="never saw 'huge'"):
        model.sample(key, cond={"kind": "huge"})
    with pytest.raises(ValueError, match="needs values for"):
        model.sample(key, 3)


@pytest.mark.parametrize(
    ("frame", "message"),
    [
        (pd.DataFrame({"a": ["1.5", "2.5", "oops", "4"]}), "data row 3 holds 'oops'"),
        (pd.DataFrame({"a": ["1,5", "2,5", "3,25"]}), "--decimal"),
        (pd.DataFrame({"a": ["$1", "€2", "$3"]}), "holds numbers"),
        (pd.DataFrame({"a": [1.5, np.inf]}), "infinity in data row 2"),
        (pd.DataFrame([[1.5, 2], [3, 4]], columns=["a", "a"]), "More than one column"),
        (pd.DataFrame({"id": range(50)}), "No column is left"),
        (pd.DataFrame(np.ones((3, 2001))), "limit of 2000"),
        (pd.DataFrame({"a": pd.Categorical(range(50_001))}), "limit of 50000"),
    ],
)
def test_bad_tables_are_refused(frame, message):
    with pytest.raises(ValueError, match=message):
        train(frame)


def test_numbers_as_names_lists_as_cells_and_gaps_in_a_given_flag(key, tmp_path):
    flags = np.arange(40) % 2 == 0
    frame = pd.DataFrame({2019: flags, 2021: np.where(flags, "a", "b"), 2030: [[1]] * 40})
    gx.save(tmp_path / "table", train(frame, given=frame.columns[:1], steps=1))
    table = gx.load(tmp_path / "table")
    assert list(table.sample(key, 3, cond={2019: jax.numpy.array(True)})) == [2019, 2021]
    assert table.sample(key, cond={2019: [None, False]})[2019].isna().tolist() == [True, False]
    with pytest.raises(ValueError, match="neither text nor a number"):
        train(frame.rename(columns={2021: pd.Timestamp(0)}))


def test_a_modelled_column_cannot_be_set(key):
    frame = pd.DataFrame({name: list("xy") * 10 for name in "abc"})
    table = train(frame, given="a", steps=1)
    assert len(table.sample(key, cond=frame)) == 20
    with pytest.raises(ValueError, match=r"\['b'\] are drawn by the model"):
        table.sample(key, cond={"a": "x", "b": "y"})


@pytest.mark.slow
def test_a_category_given_many_numbers_follows_bayes_rule_from_the_start(key):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(1200, 12))).add_prefix("x")
    chance = 1 / (1 + np.exp(-frame.to_numpy() @ rng.normal(size=12)))
    numbers, frame["y"] = list(frame), rng.random(1200) < chance
    table = gx.train(frame[200:], key=key, given=numbers, steps=1, progress=False)
    found = np.exp(table.log_prob(frame[:200].assign(y=True)))
    assert np.abs(found - chance[:200]).mean() < 0.05
