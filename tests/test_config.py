import subprocess
import sys

import pytest

import carjax
from carjax import CarjaxError
from carjax.cli.arguments import parse
from carjax.cli.configs import config_of
from carjax.config.checks import checked


def test_flags_take_their_fields_types():
    words = (
        "--config.train.learning_rate=1e-2 --config.train.refit False --config.eval.batch_size=7"
    )
    words += " --config.verifier.pca_sizes=(20,) --config compcars:recipe=finetune,backbone=tiny"
    config = config_of(parse(["train", *words.split()]))
    assert (config.recipe, config.model.backbone, config.model.frozen) == (
        "finetune",
        "tiny",
        "none",
    )
    assert (config.train.learning_rate, config.train.refit) == (0.01, False)
    assert (config.eval.batch_size, config.verifier.pca_sizes) == (7, (20,))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("compcars --config.train.epoch=3", "Did you mean train.epochs?"),
        ("compcars --config.learning_rate=3", "Did you mean train.learning_rate?"),
        ("compcars --config.train.epochs=many", "a whole number"),
        ("compcars --config.train.epochs=0", "above 0"),
        ("compcars --config.train.learning_rate=nan", "finite"),
        ("compcars --config.data.crop=tight", "box, detector, none"),
        ("compcars:recipe=quick", "fast, light, best, finetune"),
        ("compcars:backbon=tiny", "no field backbon"),
        ("compcars:backbone=tiny --config.model.frozen=block_3", "none, all, stem"),
        ("compcars:backbone=/nowhere", "carjax backbones"),
        ("compcars --sweep absent", "verifier"),
        ("configs/absent.py", "no config"),
        ("custom", "--config.data.root"),
    ],
)
def test_a_mistake_ends_in_one_message_that_names_the_fix(cli, tmp_path, arguments, message):
    status, output, errors = cli(
        "train", "--workdir", tmp_path / "run", "--config", *arguments.split()
    )
    assert (status, output) == (1, "")
    assert message in errors.splitlines()[-1]
    assert not (tmp_path / "run").exists()


def test_an_unknown_field_is_refused_in_python_and_in_a_file(tmp_path):
    config = carjax.load_config("compcars").unlock()
    config.train.epoch = 3
    with pytest.raises(CarjaxError, match=r"train\.epochs"):
        carjax.train(config, tmp_path)
    lines = [
        "import carjax",
        "def get_config():",
        " c = carjax.load_config('compcars')",
        " c.sed = 1",
    ]
    (tmp_path / "mine.py").write_text("\n".join(lines))
    with pytest.raises(CarjaxError, match="sed"):
        carjax.load_config(tmp_path / "mine.py")


def test_help_imports_nothing_heavy():
    code = "import sys, carjax.cli.main; assert not {'jax', 'numpy', 'polars'} & set(sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_paths_may_be_path_objects_and_the_callers_config_is_left_alone(tmp_path):
    config = carjax.load_config("custom")
    config.data.root = tmp_path
    assert checked(config).data.root == str(tmp_path)
    assert config.data.root is tmp_path
