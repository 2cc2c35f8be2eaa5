import pytest

from hiersql.models.ensembles.blend import Blend
from hiersql.models.ensembles.lightgbm_aliases import CANONICAL_NAMES, RESERVED_NAMES
from hiersql.models.ensembles.lightgbm_parameters import is_lightgbm_parameter
from hiersql.utils.errors import HiersqlError, NotFoundError


def test_lightgbm_parameters_aliases_become_canonical_names():
    assert Blend(lightgbm="n_estimators=7+eta=0.3").lightgbm == {
        "num_iterations": "7",
        "learning_rate": "0.3",
    }


def test_lightgbm_parameters_reserved_names_and_aliases_raise():
    reserved_aliases = {alias for alias, name in CANONICAL_NAMES.items() if name in RESERVED_NAMES}
    assert {"objective", "loss", "n_jobs", "random_state", "fs", "config_file", "workers"} <= reserved_aliases
    for alias in reserved_aliases:
        with pytest.raises(HiersqlError, match=f"{alias} is reserved"):
            Blend(lightgbm={alias: 1})


@pytest.mark.parametrize("name", ["num_leafs", "NUM_LEAVES", "num_leaves max_depth", "num_leaves=3", "", 7])
def test_lightgbm_parameters_unknown_name_raises_without_output(name, capfd):
    with pytest.raises(NotFoundError, match="Unknown LightGBM setting"):
        Blend(lightgbm={name: 3})
    assert capfd.readouterr() == ("", "")


def test_lightgbm_parameters_misspelt_name_suggests_nearest():
    with pytest.raises(NotFoundError, match="Did you mean 'learning_rate'"):
        Blend(lightgbm="lerning_rate=0.1")


def test_lightgbm_parameters_name_missing_from_table_is_checked_by_lightgbm(monkeypatch):
    monkeypatch.delitem(CANONICAL_NAMES, "path_smooth")
    assert Blend(lightgbm="path_smooth=5").lightgbm == {"path_smooth": "5"}


@pytest.mark.filterwarnings("ignore:.*keyword has been found in `params`")
def test_canonical_names_configurable_aliases_are_known_to_installed_lightgbm():
    aliases = [alias for alias, name in CANONICAL_NAMES.items() if name not in RESERVED_NAMES]
    assert [alias for alias in aliases if not is_lightgbm_parameter(alias)] == []
