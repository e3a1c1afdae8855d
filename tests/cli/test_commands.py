import os
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import gxflow as gx
from gxflow.cli import commands
from gxflow.cli.main import main


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(commands, "cache_compiled_code", lambda: None)
    rng = np.random.default_rng(0)
    pd.DataFrame({"kind": ["=a", "b"] * 50, "size": rng.normal([0, 9] * 50)}).to_csv(
        "t.csv", index=False
    )


def run(line):
    return main(line.split())


@pytest.mark.slow
def test_a_table_from_training_to_scores(capsys):
    assert run("train t.csv -o m --steps 200 --given kind") == 0
    assert "100 of 100 rows used" in capsys.readouterr().err
    pd.DataFrame({"kind": ["b", "=a"]}).to_csv("given.csv", index=False)
    assert run("sample m -n 400 --given given.csv -o out.csv") == 0
    means = pd.read_csv("out.csv").groupby("kind")["size"].mean().to_dict()
    assert means == pytest.approx({"'=a": 0, "b": 9}, abs=0.7)
    pd.DataFrame({"size": [9, 0, None, 9], "kind": ["b", "b", "b", "c"]}).to_csv(
        "new.csv", index=False
    )
    assert run("score m new.csv -o scores.csv") == 0
    scores = pd.read_csv("scores.csv")["log_prob"]
    assert scores[0] > scores[1]
    assert scores.notna().tolist() == [True, True, True, False]
    assert "warning: Training never saw 'c'" in capsys.readouterr().err
    pd.DataFrame({"size": [None, 1.25], "kind": ["b", "=a"]}).to_csv("gaps.csv", index=False)
    assert run("impute m gaps.csv -o filled.csv") == 0
    assert pd.read_csv("filled.csv")["size"].tolist() == [pytest.approx(9, abs=4), 1.25]
    assert run("sample m -n 9 --observed kind b --observed size 8.5 -o out.csv") == 0
    assert set(pd.read_csv("out.csv")["size"]) == {8.5}
    assert run("info m") == 0
    assert "given: 2 categories" in capsys.readouterr().out


@pytest.mark.slow
def test_labelled_images_from_an_npz():
    images, labels = gx.datasets.digits()
    np.savez("d.npz", x=images, y=labels)
    assert run("train d.npz -o m --given y --method imm --steps 2 --quiet") == 0
    assert run("sample m -o grid.png --steps 1") == 0
    with Image.open("grid.png") as picture:
        assert picture.size == (80, 80)
    assert run("sample m -o x.npy") == 1


def test_arrays_score_as_they_do_in_python(key):
    flow = gx.ContinuousNormalizingFlow(gx.TimeDependentResNet(2, key=key), 2)
    gx.save("m", flow)
    assert run("sample m -n 5 -o x.npy") == run("sample m -n 5 -o x.csv") == 0
    assert run("score m x.csv -o scores.npy") == 0
    np.testing.assert_allclose(np.load("scores.npy"), flow.log_prob(np.load("x.npy")), rtol=1e-6)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("train missing.csv -o m", "No such file"),
        ("train t.csv -o t.csv", "destroy an input"),
        ("train t.csv -o m --drop colour", "no column 'colour'"),
        ("train t.csv -o t.csv/m", "Cannot write"),
        ("sample t.csv -o x.txt", "must end in"),
        ("info t.csv", "not a safetensors file"),
    ],
)
def test_a_mistake_gets_one_line_and_exit_code_1(capsys, line, message):
    assert run(line) == 1
    error = capsys.readouterr().err
    assert message in error
    assert error.count("\n") == 1


@pytest.mark.slow
def test_the_demo_in_its_own_process(tmp_path):
    command = [sys.executable, "-m", "gxflow", "demo", "--steps", "300", "--quiet"]
    env = os.environ | {"JAX_COMPILATION_CACHE_DIR": str(tmp_path / "cache")}
    output = subprocess.run(command, env=env, capture_output=True, text=True, check=True).stdout
    assert float(output.split("KL from the truth:")[1].split()[0]) < 0.5
    assert (tmp_path / "demo" / "swiss_roll.png").stat().st_size > 10_000
    assert any((tmp_path / "cache").iterdir())
