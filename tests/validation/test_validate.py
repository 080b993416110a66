import json
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import xarray as xr
from scipy import stats

import jaxnet as jn
from jaxnet.cli.main import main
from jaxnet.validation import cases, memories, table


def verdicts(*names, seed=0):
    return jn.validate(names, seed=seed, progress=False)["passed"].values.tolist()


@pytest.fixture
def plant(monkeypatch):
    """Patch the simulator, with nothing compiled or remembered before or after it."""

    def forget():
        jax.clear_caches()
        memories._two_steps.cache_clear()

    def patch(owner, name, replacement):
        monkeypatch.setattr(owner, name, replacement)
        forget()

    yield patch
    forget()


def test_the_table_covers_every_family_with_distinct_names():
    names = [case.name for _, case in table.chosen_cases(())]
    assert len({*names, *table.FAMILIES}) == len(names) + 6 >= 36
    assert min(map(len, table.FAMILIES.values())) >= 4


def test_a_transposed_matrix_misses(plant):
    assert verdicts("balanced_amplification") == [True]
    product = jn.Dense.product
    plant(jn.Dense, "product", lambda weights, trials: product(weights.T, trials))
    assert verdicts("balanced_amplification") == [False]


def test_a_kept_diagonal_misses(plant):
    assert verdicts("first_step", "second_step", seed=1) == [True, True]
    hopfield = jn.Hopfield
    plant(jn, "Hopfield", lambda xi: hopfield(xi, jn.LowRank(xi.T / xi.shape[1], xi.T)))
    assert verdicts("first_step", "second_step", seed=1) == [False, False]


def test_noise_scaled_by_dt_instead_of_its_root_misses(plant):
    assert verdicts("stationary_variance", seed=2) == [True]
    # A step's noise is a force of size 1 / sqrt(dt), held for dt.
    plant(jax.lax, "rsqrt", jnp.ones_like)
    assert verdicts("stationary_variance", seed=2) == [False]


def test_a_case_depends_on_the_seed_and_not_on_its_company():
    def measured(*names, seed):
        data = jn.validate(names, seed=seed, progress=False)
        return data["measured"].sel(case="dense_bit_error").values[:3].tolist()

    alone = measured("dense_bit_error", seed=3)
    assert alone == measured("initial_growth", "dense_bit_error", seed=3)
    assert alone != measured("dense_bit_error", seed=4)


def test_tolerances_give_the_stated_rate_of_false_alarms():
    samples = np.random.default_rng(0).normal(size=(12, 1))
    comparison = cases.sampled(0, 0, samples, allowance=0.25)
    assert comparison.error == pytest.approx(stats.sem(samples))
    sigmas = (comparison.tolerance - 0.25) / comparison.error
    assert 2 * stats.t.sf(sigmas, 11) == pytest.approx(cases.FALSE_ALARM, rel=1e-6)


def test_the_command_writes_its_table_data_and_report(tmp_path, capsys):
    assert (
        main(["validate", "initial_growth", "kreiss_constant", "--json", f"--out={tmp_path}"]) == 0
    )
    rows = json.loads(capsys.readouterr().out)
    assert [row["verdict"] for row in rows] == ["pass", "pass"]
    assert all(abs(row["measured"] - row["predicted"]) <= row["tolerance"] for row in rows)
    assert xr.load_dataset(tmp_path / "validate.nc")["passed"].all()
    page = (tmp_path / "validate.html").read_text()
    assert page.count("<img") == 2 and "K = w / 4 + 1 / w" in page
    assert all(link.startswith(("#", "data:")) for link in re.findall('(?:src|href)="(.*?)"', page))


def test_a_nan_or_a_failed_solve_is_a_miss_and_the_rest_still_run(tmp_path, capsys, monkeypatch):
    def fails(net):
        raise jn.SolveError("<b>no</b> answer")

    monkeypatch.setattr(jn, "kreiss_constant", fails)
    monkeypatch.setattr(jn, "numerical_abscissa", lambda net: np.nan)
    assert main(["validate", "initial_growth", "kreiss_constant", f"--out={tmp_path}"]) == 1
    printed = capsys.readouterr()
    assert printed.out.count("MISS") == 2 and "<b>no</b> answer" in printed.err
    assert "&lt;b&gt;no" in (tmp_path / "validate.html").read_text()


def test_an_unknown_name_lists_the_families(tmp_path, capsys):
    assert main(["validate", "ring", f"--out={tmp_path / 'out'}"]) == 1
    assert "linear, memories, balanced, rings, lines, tuning" in capsys.readouterr().err
    assert not (tmp_path / "out").exists()
